#include "overlay/dialect/gguf/pre_tokenizer.h"

#include <re2/re2.h>

#include "overlay/dialect/gguf/token_list.h"

namespace graftfs {
namespace {

// The patterns that cut the text, one after the other.
using Splits = std::vector<std::string>;

constexpr const char* kByteLevelSplit =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr const char* kDigitSplit = R"(\p{N})";

struct PreTokenizer {
  std::string_view name;
  Splits splits;
  std::optional<bool> ignores_merges;
};

std::vector<PreTokenizer> known_pre_tokenizers() {
  const std::string endings = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string digit = kDigitSplit, digits = digit + "{1,3}",
                    spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const auto like_llama = [&](const std::string& letter, const std::string& number,
                              const char* marks) {
    return Splits{endings + "|" + lead + letter + "+|" + number + R"(| ?[^\s\p{L})" + marks +
                  R"(\p{N}]+[\r\n]*)" + spaces};
  };
  const auto by_case = [&](const std::string& ending, const std::string& number) {
    const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])",
                      lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
    return Splits{lead + upper + "*" + lower + "+" + ending + "|" + lead + upper + "+" + lower +
                  "*" + ending + "|" + number + R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*)" + spaces};
  };
  const std::string deepseek_words =
      R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+)"
      R"(|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*)";
  return {{"gpt-2", {kByteLevelSplit}, false},
          {"smollm", {digit, kByteLevelSplit}, false},
          {"llama-bpe", like_llama(R"(\p{L})", digits, ""), true},
          {"dbrx", like_llama(R"(\p{L})", digits, ""), false},
          {"qwen2", like_llama(R"(\p{L})", digit, ""), false},
          {"qwen35", like_llama(R"([\p{L}\p{M}])", digit, R"(\p{M})"), false},
          {"gpt-4o", by_case(endings + "?", digits), std::nullopt},
          {"tekken", by_case("", digit), true},
          {"deepseek-v3", {digits, "[一-龥぀-ゟ゠-ヿ]+", deepseek_words + spaces}, false}};
}

// Null if a step does anything but cut.
std::optional<Splits> splits_of(const nlohmann::json& structure) {
  Splits splits;
  for (const nlohmann::json& step : tokenizer_steps(structure, "pre_tokenizer")) {
    const std::string type = step.value("type", "");
    if (type == "ByteLevel" && !step.value("add_prefix_space", true)) {
      if (step.value("use_regex", true)) splits.emplace_back(kByteLevelSplit);
    } else if (type == "Digits" && step.value("individual_digits", false)) {
      splits.emplace_back(kDigitSplit);
    } else if (type == "Split" && step.value("behavior", "") ==
                                      (step.value("invert", false) ? "Removed" : "Isolated")) {
      std::string& pattern = splits.emplace_back(step.at("pattern").value("Regex", ""));
      RE2::GlobalReplace(&pattern, "\r\n", R"(\\r\\n)");
    } else {
      return std::nullopt;
    }
  }
  return splits;
}

}  // namespace

std::optional<std::string_view> pre_tokenizer_name(const nlohmann::json& structure) {
  // llama.cpp normalizes nothing, but nearly all text is NFC already.
  for (const nlohmann::json& step : tokenizer_steps(structure, "normalizer"))
    if (step.value("type", "") != "NFC") return std::nullopt;
  const std::optional<Splits> splits = splits_of(structure);
  const bool ignores_merges = structure.at("model").value("ignore_merges", false);
  for (const PreTokenizer& known : known_pre_tokenizers())
    if (known.splits == splits && known.ignores_merges.value_or(ignores_merges) == ignores_merges)
      return known.name;
  return std::nullopt;
}

std::optional<std::string_view> pre_tokenizer_of_class(const Json& config) {
  const Json name = config.value("tokenizer_class", Json());
  if (name == "Qwen2Tokenizer" || name == "Qwen2TokenizerFast") return "qwen2";
  return std::nullopt;
}

}  // namespace graftfs
