// Accepts the structures of tokenizers that llama.cpp is known to reproduce, and no other.

#include <re2/re2.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "overlay/dialect/gguf/token_list.h"
#include "overlay/model/layout/family.h"

namespace graftfs {
namespace {

using TokenizerStep = nlohmann::json;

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
          {"seed-coder",
           {endings + "|" + lead + R"(\p{L}+|\p{N}{1}| ?[^\s\p{L}\p{N}\r\n]+)" + spaces},
           false},
          {"gpt-4o", by_case(endings + "?", digits), std::nullopt},
          {"tekken", by_case("", digit), true},
          {"deepseek-v3", {digits, "[一-龥぀-ゟ゠-ヿ]+", deepseek_words + spaces}, false}};
}

// Returns the pre-tokenizer's patterns, or null unless it only splits and then encodes bytes.
std::optional<Splits> splits_of(const std::vector<TokenizerStep>& steps) {
  if (steps.empty() || steps.back().value("type", "") != "ByteLevel") return std::nullopt;
  Splits splits;
  for (const TokenizerStep& step : steps) {
    const std::string type = step.value("type", "");
    if (&step == &steps.back()) {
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

// The bytes of printable text in UTF-8. Published tokenizers lack some of the others.
bool is_byte_of_text(int byte) {
  return byte == '\t' || byte == '\n' ||
         (byte >= ' ' && byte <= 0xF0 && byte != 0x7F && byte != 0xC0 && byte != 0xC1);
}

// Byte-level BPE moves the bytes that do not print to the characters from U+0100 on.
std::string byte_level_symbol(int byte) {
  const int point = byte <= ' '                    ? 0x100 + byte
                    : byte >= 0x7F && byte <= 0xA0 ? 0x121 + byte - 0x7F
                    : byte == 0xAD                 ? 0x143
                                                   : byte;
  if (point < 0x80) return {static_cast<char>(point)};
  return {static_cast<char>(0xC0 | point >> 6), static_cast<char>(0x80 | (point & 0x3F))};
}

std::string decoded_charsmap(std::string_view base64) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0, count = 0;
  for (const char digit : base64.substr(0, base64.find('='))) {
    const size_t value = kDigits.find(digit);
    if (value == std::string_view::npos) fail("tokenizer.json: precompiled_charsmap is not Base64");
    bits = bits << 6 | static_cast<uint32_t>(value);
    count += 6;
    if (count < 8) continue;
    count -= 8;
    bytes += static_cast<char>(bits >> count);
  }
  return bytes;
}

TokenizerStep replacing_step(const char* kind, std::string_view pattern, std::string_view content) {
  return {{"type", "Replace"}, {"pattern", {{kind, pattern}}}, {"content", content}};
}

class StructureMatcher {
 public:
  StructureMatcher(TokenList& list, std::string_view model_type)
      : list_(list),
        rules_(list.rules),
        has_gemma4_(text_at(gguf_family(model_type), "tokenizer") == "gemma4"),
        model_(list.structure.value("model", nlohmann::json::object())),
        normalizers_(tokenizer_steps(list.structure, "normalizer")),
        pre_tokenizers_(tokenizer_steps(list.structure, "pre_tokenizer")) {
    // llama.cpp seldom composes accents, but nearly all text is NFC already.
    rules_.composes = std::erase(normalizers_, TokenizerStep{{"type", "NFC"}}) > 0;
    // For these families, transformers disregards the class that the config names.
    if (!is_one_of(model_type, {"mistral", "mistral3", "ministral3", "mixtral", "phi3", "ernie4_5",
                                "ernie4_5_moe"}) ||
        is_byte_level())
      class_ = text_at(list.settings.config, "tokenizer_class");
  }

  void match() {
    for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"})
      if (const auto value = model_.find(key);
          value != model_.end() && !value->is_null() && *value != 0 && *value != nlohmann::json(""))
        list_.differs(fmt::format("the model of tokenizer.json has {}", key));
    is_byte_level() ? match_byte_level() : match_pieces();
    if (!normalizers_.empty()) refuse_step("normalizer", normalizers_.front());
  }

 private:
  bool is_byte_level() const { return list_.kind == TokenizerKind::ByteLevel; }
  const Json& configured(std::string_view key) const {
    return value_at(list_.settings.config, key);
  }

  void refuse_step(std::string_view component, const TokenizerStep& step) {
    list_.differs(fmt::format("tokenizer.json has the {} {:.150}", component, step.dump()));
  }

  void require_bytes(const auto& is_there) {
    for (int byte = 0; byte < 256; ++byte)
      if (is_byte_of_text(byte) && !is_there(byte))
        return list_.differs(
            fmt::format("it cannot fall back on bytes: it has no token for 0x{:02X}", byte));
  }

  void match_byte_level() {
    const auto prefixes = [](const TokenizerStep& step) {
      return step.value("type", "") == "ByteLevel" && step.value("add_prefix_space", true);
    };
    const bool is_qwen2 = class_.starts_with("Qwen2Tokenizer");
    if (std::ranges::any_of(pre_tokenizers_, prefixes) ||
        ((is_qwen2 || class_.starts_with("GPT2Tokenizer")) &&
         configured("add_prefix_space") == true))
      list_.differs("it is byte-level and puts a space before the text (add_prefix_space)");

    // With only vocab.json and merges.txt, the class is all that names the pre-tokenizer.
    if (list_.structure.empty() && is_qwen2) list_.pre = "qwen2";
    const std::optional<Splits> splits = splits_of(pre_tokenizers_);
    const bool ignores_merges = model_.value("ignore_merges", false);
    for (const PreTokenizer& known : known_pre_tokenizers())
      if (known.splits == splits && known.ignores_merges.value_or(ignores_merges) == ignores_merges)
        list_.pre = known.name;

    // Both drop a byte that has no token, but only `tokenizers` merges across the gap. A vocabulary
    // that is too small for all bytes is a stand-in, and not meant for text.
    const auto ids = list_.ids_by_text();
    if (ids.size() > 256 || !model_.value("unk_token", nlohmann::json()).is_null())
      require_bytes([&](int byte) { return ids.contains(byte_level_symbol(byte)); });
  }

  void match_pieces() {
    list_.pre = "default";
    if (list_.structure.empty()) {
      if (rules_.prefix == SpacePrefix::Always && configured("legacy") == false)
        rules_.prefix = SpacePrefix::AtStart;
    } else {
      read_normalizers();
      read_pre_tokenizers();
    }
    list_.kind == TokenizerKind::Unigram ? match_unigram() : match_piece_merges();
  }

  bool take_normalizer(const TokenizerStep& step) {
    if (normalizers_.empty() || normalizers_.front() != step) return false;
    normalizers_.erase(normalizers_.begin());
    return true;
  }

  // Takes the steps that SentencePiece has too, in its order.
  void read_normalizers() {
    if (!normalizers_.empty() && normalizers_.front().value("type", "") == "Precompiled") {
      if (const TokenizerStep& table = normalizers_.front()["precompiled_charsmap"];
          !table.is_null())
        rules_.charsmap = decoded_charsmap(table.get_ref<const std::string&>());
      normalizers_.erase(normalizers_.begin());
    }
    if (normalizers_.size() > 1 && normalizers_[1] == replacing_step("Regex", " {2,}", " "))
      rules_.squeezes_spaces = take_normalizer(replacing_step("Regex", R"(\A +| +\z)", "")) &&
                               take_normalizer(replacing_step("Regex", " {2,}", " "));
    const TokenizerStep prepend{{"type", "Prepend"}, {"prepend", kSpacePiece}};
    rules_.normalizer_prefixes = take_normalizer(prepend);
    rules_.normalizer_escapes = take_normalizer(replacing_step("String", " ", kSpacePiece));
    if (!rules_.normalizer_prefixes) rules_.normalizer_prefixes = take_normalizer(prepend);
    if (rules_.normalizer_prefixes) rules_.prefix = SpacePrefix::Always;
  }

  // A step that only cuts the text changes nothing if no token reaches across such a cut.
  bool has_token_across(const RE2& cut) const {
    return std::ranges::any_of(list_.tokens, [&](const Token& token) {
      return token.type == TokenType::Normal && !is_marker_token(token.text) &&
             RE2::PartialMatch(token.text, cut);
    });
  }

  void read_metaspace(const TokenizerStep& step) {
    const std::string scheme =
        step.value("add_prefix_space", true) ? step.value("prepend_scheme", "always") : "never";
    if (rules_.prefix != SpacePrefix::Never || scheme == "never") return;
    rules_.prefix = scheme == "first" ? SpacePrefix::AtStart : SpacePrefix::UnlessSpaced;
    // With this step, a text that begins with a space gets another all the same.
    if (scheme == "always" && rules_.normalizer_escapes &&
        take_normalizer(replacing_step("Regex", R"(\A▁)", "▁▁"))) {
      rules_.prefix = SpacePrefix::Always;
      rules_.normalizer_prefixes = true;
    }
  }

  // transformers writes SentencePiece's user-defined pieces as a split at their escaped texts.
  bool read_whole_pieces(const TokenizerStep& step) {
    static const RE2 literal(R"(((?:\\[^A-Za-z0-9]|[^\\|.*+?()\[\]{}^$])+)(?:\||$))"),
        escaped(R"((?s)\\(.))");
    if (step.value("behavior", "") != "Isolated" || step.value("invert", false)) return false;
    const std::string pattern = step.at("pattern").value("Regex", "");
    const auto ids = list_.ids_by_text();
    re2::StringPiece rest(pattern);
    size_t longest = SIZE_MAX;
    for (std::string text; RE2::Consume(&rest, literal, &text);) {
      RE2::GlobalReplace(&text, escaped, R"(\1)");
      const size_t length = utf8_characters(text).size();
      if (!ids.contains(text) || length > std::exchange(longest, length)) return false;
      list_.whole_pieces.insert(ids.at(text));
    }
    return !pattern.empty() && rest.empty();
  }

  void read_pre_tokenizers() {
    static const RE2 inner_space("(?s).▁"), beside_digit(R"((?s).\pN|\pN.)");
    bool escapes = rules_.normalizer_escapes;
    for (const TokenizerStep& step : pre_tokenizers_) {
      const std::string type = step.value("type", "");
      bool is_known = false;
      if (type == "Metaspace" && &step == &pre_tokenizers_.front() &&
          step.value("replacement", "") == kSpacePiece) {
        read_metaspace(step);
        escapes = true;
        is_known = !step.value("split", true) || !has_token_across(inner_space);
      } else if (type == "Digits") {
        is_known = !has_token_across(beside_digit);
      } else if (type == "Split") {
        // Gemma splits at spaces when none are left.
        const bool is_idle =
            step.at("pattern").value("String", "") == " " && !step.value("invert", false);
        is_known = escapes && (is_idle || (pre_tokenizers_.size() <= 2 && read_whole_pieces(step)));
      }
      if (!is_known) refuse_step("pre_tokenizer", step);
    }
    if (!escapes) list_.differs("tokenizer.json does not write spaces as ▁");
  }

  void match_unigram() {
    if (model_.value("byte_fallback", false))
      list_.differs("tokenizer.json is a Unigram model that falls back on bytes");
    // `tokenizers` replaces "\r\n" as one character, which matters unless spaces are squeezed.
    if (!list_.structure.empty() && !rules_.charsmap.empty() && !rules_.squeezes_spaces)
      list_.differs("tokenizer.json has a Precompiled normalizer, and keeps extra whitespace");
    if (!list_.unknown_id) list_.differs("it is a Unigram model without an unknown token");
    if (rules_.squeezes_spaces && rules_.prefix == SpacePrefix::Never)
      list_.differs("it removes extra whitespace, but puts no space before the text");
    refuse_unused_pieces();
  }

  void match_piece_merges() {
    if (!rules_.charsmap.empty())
      list_.differs("it normalizes text, as by NFKC, which llama.cpp does only for Unigram");
    if (rules_.squeezes_spaces)
      list_.differs("it removes extra whitespace, which llama.cpp does only for Unigram");
    list_.is_gemma4 = has_gemma4_ && !list_.has_scores && rules_.prefix == SpacePrefix::Never &&
                      !class_.starts_with("LlamaTokenizer") &&
                      !model_.value("ignore_merges", false) && merges_keep_lines_apart(list_);
    if (!list_.has_scores && !list_.is_gemma4) score_by_merges(list_);
    if (!list_.structure.empty() && !model_.value("byte_fallback", false)) {
      list_.differs("the model of tokenizer.json has no byte_fallback");
    } else {
      const auto ids = list_.ids_by_text();
      require_bytes([&](int byte) {
        return ids.contains(fmt::format("<0x{:02X}>", byte)) ||
               ids.contains(std::string(1, static_cast<char>(byte)));
      });
    }
    if (list_.structure.empty()) refuse_unused_pieces();
    if (class_.starts_with("LlamaTokenizer")) follow_llama_class();
  }

  void refuse_unused_pieces() {
    for (const Token& token : list_.tokens)
      if (token.type == TokenType::Unused && !is_marker_token(token.text))
        return list_.differs(fmt::format("it never gives its piece '{:.100}'", token.text));
  }

  // This class of transformers sets the prefix by the config, whatever the files say.
  void follow_llama_class() {
    const Json& given = configured("add_prefix_space");
    if (!given.is_boolean() && rules_.prefix == SpacePrefix::Never) {
      list_.diagnostics.report(
          code::kTokenizersDiffer,
          "the tokenizer puts no space before the text, and so llama.cpp will not, but "
          "transformers does unless tokenizer_config.json has add_prefix_space: false");
      return;
    }
    rules_.prefix = given == false                 ? SpacePrefix::Never
                    : configured("legacy") == true ? SpacePrefix::UnlessSpaced
                                                   : SpacePrefix::AtStart;
  }

  TokenList& list_;
  TextRules& rules_;
  bool has_gemma4_;
  nlohmann::json model_;
  std::vector<TokenizerStep> normalizers_;  // Those that are not yet accounted for.
  std::vector<TokenizerStep> pre_tokenizers_;
  std::string class_;
};

}  // namespace

void match_structure(TokenList& list, std::string_view model_type) {
  StructureMatcher(list, model_type).match();
}

}  // namespace graftfs
