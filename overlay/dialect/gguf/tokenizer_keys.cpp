#include <re2/re2.h>

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "overlay/dialect/gguf/conversion.h"
#include "overlay/dialect/gguf/token_list.h"
#include "overlay/model/layout/end_tokens.h"
#include "overlay/model/tokenizer.h"

namespace graftfs {
namespace {

// Each pair is a special token's name in transformers, and then in GGUF, with GGUF's own spelling.
constexpr std::pair<const char*, const char*> kSpecialTokens[] = {
    {"bos", "bos"},       {"eos", "eos"},     {"unk", "unknown"},
    {"sep", "seperator"}, {"pad", "padding"}, {"mask", "mask"}};

class TokenizerWriter {
 public:
  TokenizerWriter(const Checkpoint& model, const ModelSettings& settings, std::string model_type,
                  GenerationEnds ends)
      : settings_(settings),
        model_type_(std::move(model_type)),
        ends_(std::move(ends)),
        list_(read_token_list(model, model_type_, settings.count("vocab_size"))),
        ids_(list_.ids_by_text()),
        templates_(chat_templates(model)) {}

  TokenizerKeys write() && {
    put_vocabulary();
    put_text_rules();
    find_special_tokens();
    find_first_end();
    put_frame("bos", first_tokens());
    put_frame("eos", list_.settings.frame.after);
    find_further_ends();
    if (!special_.contains("eos")) avoid_assumed_end();
    for (const auto& [name, id] : special_)
      put(fmt::format("ggml.{}_token_id", name), {GgufType::U32, id});
    result_.keys.merge(chat_template_keys(templates_));
    result_.diagnostics = std::move(list_.diagnostics);
    return std::move(result_);
  }

 private:
  void put(std::string_view key, GgufValue value) {
    result_.keys.insert_or_assign(fmt::format("tokenizer.{}", key), std::move(value));
  }

  void put_vocabulary() {
    std::string texts, scores, types, merges;
    // llama.cpp's converter gives this score, which nothing reads.
    constexpr float kNoScore = -1000;
    const Names shown = gguf_family(model_type_).value("shown_tokens", Names());
    for (const Token& token : list_.tokens) {
      const bool is_shown =
          token.type == TokenType::Control && std::ranges::count(shown, token.text) > 0;
      append_gguf_string(texts, token.text);
      append_gguf_number(scores, list_.is_gemma4 ? kNoScore : token.score);
      append_gguf_number(types,
                         static_cast<int32_t>(is_shown ? TokenType::UserDefined : token.type));
    }
    const uint64_t count = list_.tokens.size();
    constexpr std::array kNames{"gpt2", "llama", "t5"};
    put("ggml.model", {GgufType::String,
                       list_.is_gemma4 ? "gemma4" : kNames.at(static_cast<size_t>(list_.kind))});
    put("ggml.tokens", {GgufType::String, count, std::move(texts)});
    put("ggml.token_type", {GgufType::I32, count, std::move(types)});
    if (list_.kind == TokenizerKind::ByteLevel || list_.is_gemma4) {
      for (const std::string& merge : list_.merges) append_gguf_string(merges, merge);
      put("ggml.merges", {GgufType::String, list_.merges.size(), std::move(merges)});
    }
    if (list_.kind != TokenizerKind::ByteLevel)
      put("ggml.scores", {GgufType::F32, count, std::move(scores)});
  }

  void put_text_rules() {
    if (list_.pre && !list_.is_gemma4) put("ggml.pre", {GgufType::String, *list_.pre});
    result_.unknown_pre = !list_.pre;
    const TextRules& rules = list_.rules;
    put("ggml.add_space_prefix", {GgufType::Bool, rules.prefix != SpacePrefix::Never});
    if (rules.composes) put("ggml.normalizer.nfc", {GgufType::Bool, true});
    if (const Json& cleans = value_at(list_.settings.config, "clean_up_tokenization_spaces");
        cleans.is_boolean())
      put("ggml.clean_spaces", {GgufType::Bool, cleans});
    if (list_.kind == TokenizerKind::Unigram) {
      put("ggml.remove_extra_whitespaces", {GgufType::Bool, rules.squeezes_spaces});
      if (!rules.charsmap.empty())
        put("ggml.precompiled_charsmap", {GgufType::U8, rules.charsmap.size(), rules.charsmap});
    }
    result_.strips_like_phi3 = list_.strips_like_phi3;
  }

  // `token` is an id or a text.
  std::optional<uint64_t> id_of(const Json& token) const {
    if (token.is_number_unsigned() && token < list_.tokens.size()) return token.get<uint64_t>();
    const auto found = token.is_string() ? ids_.find(token.get<std::string>()) : ids_.end();
    return found != ids_.end() ? std::optional(found->second) : std::nullopt;
  }

  void find_special_tokens() {
    for (const auto& [role, in_gguf] : kSpecialTokens) {
      std::optional<uint64_t> id = id_of(list_.settings.special_token(role));
      const Json& listed = settings_.find(fmt::format("{}_token_id", role));
      if (!id && !listed.empty()) id = id_of(listed.front());
      if (id) special_[in_gguf] = *id;
    }
    if (list_.kind == TokenizerKind::Unigram && list_.unknown_id)
      special_["unknown"] = *list_.unknown_id;
  }

  void find_first_end() {
    std::vector<uint64_t>& ends = ends_.ids;
    std::erase_if(ends, [&](uint64_t id) { return id >= list_.tokens.size(); });
    const auto eos = special_.find("eos");
    if (eos != special_.end() && std::ranges::count(ends, eos->second) > 0) return;
    // The tokenizer's own end token counts too, but not one that only a stale config.json has.
    if (eos != special_.end() && (ends.empty() || id_of(list_.settings.special_token("eos"))))
      ends.push_back(eos->second);
    else if (!ends.empty())
      special_["eos"] = ends.front();
  }

  // Gemma 4 needs its first token, which some of its tokenizers leave to the chat template.
  std::vector<Json> first_tokens() {
    if (!list_.is_gemma4 || !list_.settings.frame.before.empty())
      return list_.settings.frame.before;
    if (!special_.contains("bos")) fail("llama.cpp needs a bos_token for Gemma 4's tokenizer");
    list_.diagnostics.report(
        code::kStepNote, "llama.cpp puts '{:.100}' before each text, where transformers does not",
        list_.tokens[special_.at("bos")].text);
    return {Json(special_.at("bos"))};
  }

  // Without these keys, llama.cpp adds a token for some kinds of tokenizer.
  void put_frame(const std::string& role, const std::vector<Json>& tokens) {
    std::optional<uint64_t> id;
    if (!tokens.empty()) id = id_of(tokens.front());
    put(fmt::format("ggml.add_{}_token", role), {GgufType::Bool, id.has_value()});
    if (!list_.settings.frame.is_understood || tokens.size() > 1)
      list_.differs("its post_processor does more than put one token at either end of the text");
    if (!id && !tokens.empty())
      list_.differs(fmt::format("it adds the token {:.100}, which the model has no row for",
                                tokens.front().dump()));
    if (!id) return;
    const uint64_t added = special_[role] = *id;
    // llama.cpp has one key for the token that it adds and the one that a template names.
    const std::optional<uint64_t> named = id_of(list_.settings.special_token(role));
    const auto uses_it = [&](const auto& each) { return contains(each.second, role + "_token"); };
    if (named && *named != added && std::ranges::any_of(templates_, uses_it))
      list_.differs(
          fmt::format("it adds '{:.100}' to each text, but its chat template has '{:.100}' "
                      "for {}_token",
                      list_.tokens[added].text, list_.tokens[*named].text, role));
  }

  // In the formats of gpt-oss and Gemma 4, these two do not end an answer, whatever the keys say.
  bool is_never_an_end(std::string_view text) const {
    const auto has = [&](std::string_view other) { return ids_.contains(other); };
    if (text == "</s>") return has("<|tool_response>");
    return text == "<|end|>" && (has("<|call|>") || has("<|calls|>")) &&
           (has("<|return|>") || has("<|flush|>"));
  }

  void find_further_ends() {
    if (ends_.has_stop_strings)
      list_.diagnostics.report(code::kEndToken,
                               "llama.cpp would not stop at the stop_strings of {}, since GGUF "
                               "holds only end tokens",
                               kGenerationConfigFile);
    // The last is taken first. llama.cpp also writes "eot" to close a turn, so one that it finds by
    // itself stays for as long as it can.
    std::vector<const char*> free_keys{"eom", "eot"};
    if (std::ranges::any_of(Words{"<|end|>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>"},
                            [&](std::string_view text) { return ids_.contains(text); }))
      std::ranges::reverse(free_keys);
    for (const uint64_t id : ends_.ids) {
      const std::string& text = list_.tokens[id].text;
      const auto holds_it = [&](const char* key) {
        return special_.contains(key) && special_.at(key) == id;
      };
      const bool stops =
          is_known_end_token(text) || holds_it("eos") || holds_it("eot") || holds_it("eom");
      if (is_never_an_end(text) || (!stops && free_keys.empty())) {
        list_.diagnostics.report(
            code::kEndToken, "llama.cpp would not stop at the end token '{:.100}' ({}), since {}",
            text, id,
            is_never_an_end(text) ? "it takes that for a part of the chat format"
                                  : "GGUF has keys for only three end tokens");
        return;
      }
      if (stops) continue;
      special_[free_keys.back()] = id;
      free_keys.pop_back();
    }
  }

  // Without the key, llama.cpp stops at a fixed id, which is often a comma.
  void avoid_assumed_end() {
    constexpr std::array<uint64_t, 3> kAssumed{11, 2, 1};
    const uint64_t assumed = kAssumed.at(static_cast<size_t>(list_.kind));
    const auto is_harmless = [](const Token& token) {
      return token.type == TokenType::Unused || is_known_end_token(token.text);
    };
    if (assumed >= list_.tokens.size() || is_harmless(list_.tokens[assumed])) return;
    if (const auto other = std::ranges::find_if(list_.tokens, is_harmless);
        other != list_.tokens.end())
      special_["eos"] = other - list_.tokens.begin();
    else
      list_.diagnostics.report(code::kStepNote,
                               "the model names no end token, so llama.cpp stops at '{:.100}'",
                               list_.tokens[assumed].text);
  }

  const ModelSettings& settings_;
  std::string model_type_;
  GenerationEnds ends_;
  TokenList list_;
  std::unordered_map<std::string_view, uint64_t> ids_;
  ChatTemplates templates_;
  std::map<std::string, uint64_t> special_;  // By GGUF's names.
  TokenizerKeys result_;
};

}  // namespace

bool is_known_end_token(std::string_view text) {
  return is_one_of(text, {"</s>",
                          "<eos>",
                          "[EOS]",
                          "<|endoftext|>",
                          "<|end_of_text|>",
                          "<|im_end|>",
                          "<|end|>",
                          "<|eot_id|>",
                          "<|eom_id|>",
                          "<end_of_turn>",
                          "<turn|>",
                          "<EOT>",
                          "_<EOT>",
                          "[EOT]",
                          "<|return|>",
                          "<|call|>",
                          "<|calls|>",
                          "<|flush|>",
                          "<|tool_response>",
                          "<end_of_utterance>",
                          "<｜end▁of▁sentence｜>"});
}

GgufKeys chat_template_keys(const ChatTemplates& templates) {
  GgufKeys keys;
  const auto put = [&](std::string_view ending, const Json& value) {
    keys.insert_or_assign(fmt::format("{}{}", kChatTemplateKey, ending),
                          GgufValue(GgufType::String, value));
  };
  Json names = Json::array();
  for (const auto& [given, text] : templates) {
    std::string name = given;
    RE2::GlobalReplace(&name, "[^A-Za-z0-9]", "_");
    put(name == "default" ? "" : "." + name, text);
    if (name != "default") names.push_back(name);
  }
  if (!names.empty()) put("s", names);
  return keys;
}

TokenizerKeys tokenizer_keys(const Checkpoint& model, const ModelSettings& settings) try {
  const std::string model_type = text_at(model.read_json(), "model_type");
  const GenerationEnds ends = generation_ends(model);

  Hasher hasher;
  mode_t mode = 0444;
  hasher.add(settings.count("vocab_size")).add(model_type).add(dump_json(ends.ids));
  for (const auto& [own, in_gguf] : kSpecialTokens)
    hasher.add(dump_json(settings.find(fmt::format("{}_token_id", own))));
  for (const auto& [name, file] : model.files) {
    if (!is_tokenizer_file(name) && name != kGenerationConfigFile) continue;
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
    TokenizerKeys written = TokenizerWriter(model, settings, model_type, ends).write();
    lock.lock();
    last = {digest, std::move(written)};
  }
  last.second.mode = mode;
  return last.second;
} catch (const Json::exception& error) {
  fail("tokenizer.json or a file beside it is not as transformers writes it: {}", describe(error));
}

}  // namespace graftfs
