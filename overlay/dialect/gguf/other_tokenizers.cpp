// Brings the tokenizer in a GGUF's keys together with the files of a base or an adapter.

#include <re2/re2.h>

#include <algorithm>

#include "overlay/dialect/gguf/conversion.h"
#include "overlay/dialect/gguf/token_list.h"
#include "overlay/dialect/tokenizer_files.h"
#include "overlay/model/layout/end_tokens.h"

namespace graftfs {
namespace {

Names listed_tokens(const GgufModel& gguf) {
  const auto found = gguf.keys.find("tokenizer.ggml.tokens");
  if (found == gguf.keys.end() || !found->second.count() ||
      found->second.type() != GgufType::String)
    return {};
  return found->second.json().get<Names>();
}

// Converters write the spaces of added tokens in either way.
bool is_that_token(std::string text, uint64_t hash) {
  if (token_hash(text) == hash) return true;
  RE2::GlobalReplace(&text, " ", kSpacePiece);
  return token_hash(text) == hash ||
         (text.starts_with(kSpacePiece) && token_hash(text.substr(kSpacePiece.size())) == hash);
}

bool is_filler_token(const std::string& text) {
  static const RE2 form(R"(\[PAD\d+\])");
  return text.starts_with('[') && RE2::FullMatch(text, form);
}

std::string token_id_key(std::string_view role) {
  return fmt::format("tokenizer.ggml.{}_token_id", role);
}

std::optional<uint64_t> id_in_role(const GgufModel& gguf, std::string_view role) {
  const Json id = gguf_scalar(gguf.keys, token_id_key(role));
  return id.is_number_integer() && id >= 0 ? std::optional(id.get<uint64_t>()) : std::nullopt;
}

std::vector<uint64_t> end_ids(const GgufModel& gguf) {
  std::vector<uint64_t> ids;
  for (const char* role : {"eos", "eot", "eom"})
    if (const auto id = id_in_role(gguf, role)) ids.push_back(*id);
  return ids;
}

// Says how the base's tokens differ from those that the GGUF's `rows` stand for.
std::optional<std::string> other_base_token(const GgufModel& gguf, uint64_t rows,
                                            const Checkpoint& view) {
  const Names tokens = listed_tokens(gguf);
  const Vocabulary known = whole_vocabulary(view);
  const ModelLayout layout(view);
  const uint64_t size = layout.count(Setting::VocabularySize).value_or(rows);
  if (known.empty() || tokens.empty()) {
    if (rows == size) return std::nullopt;
    return fmt::format("it has {} and the base {}", count_of(rows, "row"), size);
  }
  for (size_t id = 0; id < tokens.size(); ++id)
    if (!is_filler_token(tokens[id]) &&
        !(id < known.size() && is_that_token(tokens[id], known[id])))
      return fmt::format("its token {} is '{:.100}'", id, printable(tokens[id]));
  // The rows of an image take the place of that token's own.
  for (uint64_t id = rows; id < std::min<uint64_t>(known.size(), size); ++id)
    if (known[id] != 0 && value_at(layout.config(), "image_token_index") != id)
      return fmt::format("it has no row for the base's token {}", id);
  return std::nullopt;
}

class AdapterTokens {
 public:
  AdapterTokens(Checkpoint& model, const Checkpoint& adapter, Diagnostics& diagnostics)
      : gguf_(gguf_of(model)),
        adapter_(adapter),
        diagnostics_(diagnostics),
        tokens_(listed_tokens(gguf_)),
        ends_(end_ids(gguf_)) {}

  void follow_vocabulary(const Json& config, bool is_resized) {
    Checkpoint given{.files = adapter_.files};
    given.files.erase(std::string(kConfigFile));
    given.write_json(config);
    const ModelSettings settings(config, gguf_.family());
    const uint64_t rows = settings.count("vocab_size");
    const Vocabulary known = whole_vocabulary(adapter_);
    const auto is_replaced = [&](uint64_t id) {
      return id < std::min(known.size(), tokens_.size()) && known[id] != 0 &&
             !is_that_token(tokens_[id], known[id]);
    };
    // A new pad token often has no row, and the model is right without it.
    bool differs = is_resized;
    for (uint64_t id = 0; id < std::min<uint64_t>(rows, known.size()) && !differs; ++id)
      differs = is_replaced(id);
    if (!differs) return;
    // Gemma's own tokenizer has a token for images, which its smallest models have no row for.
    const bool may_have_more =
        !is_resized && gguf_scalar(gguf_.keys, "tokenizer.ggml.model") == "llama";
    if (known.empty() || (known.size() > rows && !may_have_more)) {
      diagnostics_.report(code::kTokenRows,
                          "the adapter changes the vocabulary, which has {}, but {}; save the "
                          "adapter with its embeddings and the tokenizer that it was trained with",
                          count_of(rows, "row"),
                          known.empty() ? "it has no tokenizer"
                                        : "its tokenizer has " + count_of(known.size(), "token"));
      return;
    }
    std::erase_if(ends_, is_replaced);
    TokenizerKeys taken = tokenizer_keys(given, settings);
    std::erase_if(gguf_.keys, [&](const auto& key) {
      return key.first.starts_with("tokenizer.ggml.") &&
             !(taken.unknown_pre && key.first == kPreTokenizerKey);
    });
    gguf_.keys.merge(taken.keys);
    if (gguf_.count("vocab_size") > 0) gguf_.set_count("vocab_size", rows);
    tokens_ = listed_tokens(gguf_);
    diagnostics_.add(taken.diagnostics);
    diagnostics_.report(code::kStepNote, "took the adapter's tokenizer");
  }

  void follow_role(const std::string& role) {
    const std::string text = special_token_text(adapter_, role + "_token");
    const std::optional<uint64_t> old = id_in_role(gguf_, role);
    if (text.empty() || (old && *old < tokens_.size() && tokens_[*old] == text)) return;
    if (const auto found = std::ranges::find(tokens_, text); found != tokens_.end()) {
      set_role(role, found - tokens_.begin());
      diagnostics_.report(code::kStepNote, "the {} token is now {:.100}", role, text);
    } else {
      diagnostics_.report(code::kTokenRows,
                          "the adapter's {} token is '{:.100}', which the model has no row for; "
                          "save the adapter with its embeddings",
                          role, text);
    }
  }

  // Generation stops where it did, and where the adapter's own config says.
  void follow_ends() {
    if (adapter_.files.contains(kGenerationConfigFile))
      std::ranges::copy(generation_ends(adapter_).ids, std::back_inserter(ends_));
    for (const uint64_t id : ends_) {
      if (id >= tokens_.size() || is_known_end_token(tokens_[id]) ||
          std::ranges::count(end_ids(gguf_), id) > 0)
        continue;
      if (!id_in_role(gguf_, "eom") || !id_in_role(gguf_, "eot"))
        set_role(id_in_role(gguf_, "eom") ? "eot" : "eom", id);
      else
        diagnostics_.report(code::kEndToken,
                            "llama.cpp would not stop at the end token '{:.100}' ({}), since GGUF "
                            "has keys for only three end tokens",
                            printable(tokens_[id]), id);
    }
  }

  void follow_templates() {
    const GgufKeys keys = chat_template_keys(chat_templates(adapter_));
    if (std::ranges::all_of(keys, [&](const auto& key) {
          return gguf_.keys.contains(key.first) && gguf_.keys.at(key.first) == key.second;
        }))
      return;
    std::erase_if(gguf_.keys,
                  [](const auto& key) { return key.first.starts_with(kChatTemplateKey); });
    gguf_.keys.insert(keys.begin(), keys.end());
    diagnostics_.report(code::kStepNote, "took the adapter's chat template");
  }

 private:
  void set_role(std::string_view role, uint64_t id) {
    gguf_.keys.insert_or_assign(token_id_key(role), GgufValue(GgufType::U32, id));
  }

  GgufModel& gguf_;
  const Checkpoint& adapter_;
  Diagnostics& diagnostics_;
  Names tokens_;
  std::vector<uint64_t> ends_;
};

}  // namespace

void settle_base_tokens(const Checkpoint& model, Checkpoint& view, Diagnostics& diagnostics) {
  const GgufModel& gguf = gguf_of(model);
  const auto table = model.tensors.find(kGgufEmbedding);
  if (table == model.tensors.end()) fail("it has no {}", kGgufEmbedding);
  const uint64_t rows = table->second.shape().at(0);
  if (const auto difference = other_base_token(gguf, rows, view)) {
    diagnostics.report(code::kTokenRows,
                       "the GGUF has another vocabulary than the base, since {}; name the model "
                       "that it was made of, with its tokenizer",
                       *difference);
    return;
  }
  if (const Json own = gguf_scalar(gguf.keys, kChatTemplateKey); own.is_string()) {
    ChatTemplates given = chat_templates(view);
    if (given.empty()) {
      view.files["chat_template.jinja"] = {nullptr, inline_data(own.get<std::string>(), gguf.mode)};
      diagnostics.report(code::kStepNote, "took the GGUF's chat template, since the base has none");
    } else if (given["default"] != own.get<std::string>()) {
      diagnostics
          .report(code::kTokenizersDiffer,
                  "the GGUF has another chat template, but the view has the base's")
          .until({"files", "config"}, {"chat_template.jinja", "tokenizer_config.json"});
    }
  }
  std::vector<uint64_t> ends = generation_ends(view).ids;
  const std::optional<uint64_t> end = id_in_role(gguf, "eos");
  if (!end || *end >= rows || std::ranges::count(ends, *end) > 0 ||
      end == special_token_id(view, "eos_token"))
    return;
  ends.push_back(*end);
  set_end_tokens(view, ends);
  diagnostics.report(code::kStepNote, "generation stops at the GGUF's end token {} too", *end);
}

void report_ignored_tokenizer(const Checkpoint& model, Diagnostics& diagnostics) {
  if (tokenizer_file_names(model).empty()) return;
  const GgufModel& gguf = gguf_of(model);
  const Checkpoint files{.files = model.files};
  const auto report = [&](std::string_view what, std::string_view cure) {
    diagnostics
        .report(code::kNoEffect,
                "a GGUF has its own {}, which the files beside it do not change; {}", what, cure)
        .mended_by(view_key("output"));
  };
  if (const ChatTemplates given = chat_templates(files);
      given.contains("default") && gguf_scalar(gguf.keys, kChatTemplateKey) != given.at("default"))
    report("chat template",
           fmt::format("set it with `output: {{metadata: {{{}: {{$text: FILE}}}}}}`",
                       kChatTemplateKey));
  if (const auto end = special_token_id(files, "eos_token"); end && end != id_in_role(gguf, "eos"))
    report("end token", fmt::format("set it with `output: {{metadata: {{{}: {}}}}}`",
                                    token_id_key("eos"), *end));
  if (other_base_token(gguf, listed_tokens(gguf).size(), files))
    diagnostics.report(code::kNoEffect,
                       "a GGUF has its own tokens, which the files beside it do not change; bring "
                       "the tokenizer before the model is converted");
}

void follow_adapter_tokens(Checkpoint& model, const Checkpoint& adapter, const Json& config,
                           bool is_resized, Diagnostics& diagnostics) try {
  bool has_files = false;
  for (const auto& [name, file] : adapter.files) {
    if (!is_tokenizer_file(name) && name != kGenerationConfigFile) continue;
    gguf_of(model).mode &= file.open(name)->traits().mode;
    has_files = true;
  }
  if (!has_files && !is_resized) return;
  AdapterTokens tokens(model, adapter, diagnostics);
  tokens.follow_vocabulary(config, is_resized);
  tokens.follow_role("bos");
  tokens.follow_role("eos");
  tokens.follow_ends();
  tokens.follow_templates();
} catch (const Json::exception&) {
  fail("the adapter's tokenizer is not as transformers writes it");
}

}  // namespace graftfs
