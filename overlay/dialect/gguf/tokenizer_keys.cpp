#include <re2/re2.h>

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "overlay/dialect/gguf/conversion.h"
#include "overlay/dialect/gguf/token_list.h"
#include "overlay/model/tokenizer.h"

namespace graftfs {
namespace {

// The regular expressions that split the text, in the order in which they apply.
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

// Returns the pre-tokenizer's patterns, or null if one of its steps does more than split.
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

// Returns llama.cpp's name for the pre-tokenizer of a byte-level tokenizer.json, if it is known.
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

// With only vocab.json and merges.txt, the tokenizer's class is all that names the pre-tokenizer.
std::optional<std::string_view> pre_tokenizer_of_class(const Json& config) {
  const Json name = config.value("tokenizer_class", Json());
  if (name == "Qwen2Tokenizer" || name == "Qwen2TokenizerFast") return "qwen2";
  return std::nullopt;
}

// Each pair is a special token's name in transformers, and then in GGUF, with GGUF's own spelling.
constexpr std::pair<const char*, const char*> kSpecialTokens[] = {
    {"bos", "bos"},       {"eos", "eos"},     {"unk", "unknown"},
    {"sep", "seperator"}, {"pad", "padding"}, {"mask", "mask"}};

class TokenizerWriter {
 public:
  TokenizerWriter(const Checkpoint& model, const ModelSettings& settings)
      : model_(model),
        settings_(settings),
        config_(model.read_json("tokenizer_config.json")),
        list_(read_token_list(model, config_, settings.count("vocab_size"))) {}

  TokenizerKeys write() && {
    put_vocabulary();
    put_special_tokens();
    put_added_ends();
    put_templates();
    note_differences();
    return std::move(result_);
  }

 private:
  void put(std::string_view key, GgufValue value) {
    result_.keys.insert_or_assign(fmt::format("tokenizer.{}", key), std::move(value));
  }

  void put_vocabulary() {
    std::string texts, scores, types, merges;
    for (const Token& token : list_.tokens) {
      append_gguf_string(texts, token.text);
      append_gguf_number(scores, token.score);
      append_gguf_number(types, static_cast<int32_t>(token.type));
    }
    const uint64_t count = list_.tokens.size();
    put("ggml.model", {GgufType::String, list_.is_byte_level ? "gpt2" : "llama"});
    put("ggml.tokens", {GgufType::String, count, std::move(texts)});
    put("ggml.token_type", {GgufType::I32, count, std::move(types)});
    const auto pre = !list_.is_byte_level      ? "default"
                     : list_.structure.empty() ? pre_tokenizer_of_class(config_)
                                               : pre_tokenizer_name(list_.structure);
    if (pre) put("ggml.pre", {GgufType::String, *pre});
    result_.unknown_pre = !pre;
    if (list_.is_byte_level) {
      for (const std::string& merge : list_.merges) append_gguf_string(merges, merge);
      put("ggml.merges", {GgufType::String, list_.merges.size(), std::move(merges)});
    } else {
      put("ggml.scores", {GgufType::F32, count, std::move(scores)});
    }
    const Json given = config_.value("add_prefix_space", Json());
    put("ggml.add_space_prefix",
        {GgufType::Bool, given.is_boolean() ? given : Json(list_.prepends_space)});
  }

  // The search runs backwards, so that an added token wins over an earlier one with its text.
  std::optional<uint64_t> id_of(const Json& token) const {
    const Json text = token.is_object() ? token.value("content", Json()) : token;
    for (size_t id = list_.tokens.size(); text.is_string() && id-- > 0;)
      if (list_.tokens[id].text == text.get_ref<const std::string&>()) return id;
    return std::nullopt;
  }

  void put_special_tokens() {
    const Json older = model_.read_json("special_tokens_map.json");
    for (const auto& [own, in_gguf] : kSpecialTokens) {
      const std::string name = fmt::format("{}_token", own);
      std::optional<uint64_t> id = id_of(config_.value(name, older.value(name, Json())));
      Json listed = settings_.find(name + "_id");
      if (listed.is_array() && !listed.empty()) listed = Json(listed.front());
      if (!id && listed.is_number_unsigned() && listed < list_.tokens.size()) id = listed;
      if (id) put(fmt::format("ggml.{}_token_id", in_gguf), {GgufType::U32, *id});
    }
  }

  // Without these keys, llama.cpp adds a BOS token for some kinds of tokenizer.
  void put_added_ends() {
    for (const std::string end : {"bos", "eos"}) {
      const std::string id_key = fmt::format("ggml.{}_token_id", end);
      Json adds = config_.value(fmt::format("add_{}_token", end), Json());
      if (!adds.is_boolean() && (list_.is_byte_level || !list_.structure.empty())) {
        const auto id = added_by_template(end == "bos");
        if (id && end == "bos") put(id_key, {GgufType::U32, *id});
        adds = id && gguf_scalar(result_.keys, "tokenizer." + id_key) == *id;
      }
      if (adds == false && added_by_template(end == "bos") &&
          config_.contains(fmt::format("add_{}_token", end)))
        result_.diagnostics.report(
            code::kTokenizersDiffer,
            "add_{}_token is false in tokenizer_config.json, which llama.cpp will follow, though "
            "tokenizer.json adds one; correct either",
            end);
      if (adds.is_boolean()) put(fmt::format("ggml.add_{}_token", end), {GgufType::Bool, adds});
    }
  }

  std::optional<uint64_t> added_by_template(bool at_start) const {
    for (const nlohmann::json& step : tokenizer_steps(list_.structure, "post_processor")) {
      const nlohmann::json single = step.value("single", nlohmann::json::array());
      if (single.empty()) continue;
      if (const nlohmann::json& item = at_start ? single.front() : single.back();
          item.contains("SpecialToken"))
        return id_of(item.at("SpecialToken").at("id").get<std::string>());
    }
    return std::nullopt;
  }

  std::string template_file(const std::string& name) const {
    const DataPtr data = model_.files.at(name).open(name);
    const std::string bytes = read_small_file(*data, data->origin());
    return with_context(data->origin(), [&] { return as_text_file(bytes); });
  }

  void note_differences() {
    const auto strips = [](const auto& token) {
      return token.value("rstrip", false) || token.value("lstrip", false);
    };
    const bool any_strips =
        std::ranges::any_of(list_.structure.value("added_tokens", nlohmann::json::array()),
                            strips) ||
        std::ranges::any_of(config_.value("added_tokens_decoder", Json::object()), strips);
    result_.strips_like_phi3 =
        any_strips && id_of("<unk>") && id_of("<s>") && id_of("</s>") && id_of("<|endoftext|>");
    if (any_strips && !result_.strips_like_phi3)
      result_.diagnostics.report(
          code::kStepNote,
          "llama.cpp keeps the spaces that this tokenizer strips beside added tokens");
    if (list_.prepends_space && config_.value("legacy", Json()) != true)
      result_.diagnostics.report(
          code::kStepNote,
          "llama.cpp puts a space after each special token, where transformers may not");
    if (!list_.left_out.empty())
      result_.diagnostics.report(code::kStepNote, "left out {} past vocab_size, such as '{:.100}'",
                                 count_of(list_.left_out.size(), "added token"),
                                 list_.left_out.front());
  }

  std::map<std::string, std::string> named_templates() {
    static const RE2 further(R"(additional_chat_templates/([^/]+)\.jinja)");
    std::map<std::string, std::string> in_files, in_config;
    for (const auto& file : model_.files)
      if (std::string name = "default";
          file.first == "chat_template.jinja" || RE2::FullMatch(file.first, further, &name))
        in_files[name] = template_file(file.first);
    Json given = config_.value("chat_template", Json());
    if (given.is_null() && in_files.empty())
      given = model_.read_json("chat_template.json").value("chat_template", Json());
    if (given.is_string()) in_config["default"] = given;
    if (given.is_array())
      for (const Json& named : given) in_config[named.at("name")] = named.at("template");
    if (in_config.empty()) return in_files;
    if (in_files.contains("default") && in_files.at("default") != in_config["default"])
      result_.diagnostics.report(
          code::kTokenizersDiffer,
          "the chat template is that of tokenizer_config.json, as in llama.cpp's converter, though "
          "transformers takes the other one in chat_template.jinja; drop the wrong one");
    return in_config;
  }

  void put_templates() {
    Json names = Json::array();
    for (const auto& [given, text] : named_templates()) {
      std::string name = given;
      RE2::GlobalReplace(&name, "[^A-Za-z0-9]", "_");
      put(name == "default" ? "chat_template" : "chat_template." + name, {GgufType::String, text});
      if (name != "default") names.push_back(name);
    }
    if (!names.empty()) put("chat_templates", {GgufType::String, names});
  }

  const Checkpoint& model_;
  const ModelSettings& settings_;
  Json config_;
  TokenList list_;
  TokenizerKeys result_;
};

}  // namespace

TokenizerKeys tokenizer_keys(const Checkpoint& model, const ModelSettings& settings) try {
  Hasher hasher;
  mode_t mode = 0444;
  hasher.add(settings.count("vocab_size"));
  for (const auto& [own, in_gguf] : kSpecialTokens)
    hasher.add(dump_json(settings.find(fmt::format("{}_token_id", own))));
  for (const auto& [name, file] : model.files) {
    if (!is_tokenizer_file(name)) continue;
    const DataPtr data = file.open(name);
    hasher.add(name).add(data->traits().digest);
    mode &= data->traits().mode;
  }
  const Digest digest = hasher.finish();

  // The mutex guards `last`, and is not held while files are read.
  static std::mutex mutex;
  static std::pair<Digest, TokenizerKeys> last;
  std::unique_lock lock(mutex);
  if (last.first != digest) {
    lock.unlock();
    TokenizerKeys written = TokenizerWriter(model, settings).write();
    lock.lock();
    last = {digest, std::move(written)};
  }
  last.second.mode = mode;
  return last.second;
} catch (const Json::exception& error) {
  const std::string_view message = error.what();
  fail("tokenizer.json or a file beside it is not as transformers writes it: {}",
       message.substr(message.find("] ") + 2));
}

}  // namespace graftfs
