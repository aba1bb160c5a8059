#include "overlay/dialect/tokenizer_files.h"

#include <sentencepiece_processor.h>

#include <algorithm>

#include "base/text.h"
#include "overlay/model/layout/end_tokens.h"
#include "overlay/model/layout/model_layout.h"
#include "overlay/model/tokenizer_settings.h"

namespace graftfs {
namespace {

namespace tokenizer_set {

constexpr std::string_view kSettings = kTokenizerConfigFile, kRoles = "special_tokens_map.json",
                           kAdded = "added_tokens.json", kWhole = "tokenizer.json";
constexpr const char *kAddedKey = "added_tokens_decoder", *kTemplateKey = "chat_template",
                     *kEndRole = "eos_token";

// Whether the file holds the tokens, in any of the forms that a tokenizer may have side by side.
bool holds_tokens(std::string_view name) {
  return is_tokenizer_file(name) && !contains(name, "/") && !is_template_file(name) &&
         !name.ends_with(".py") && !is_one_of(name, {kSettings, kRoles});
}

bool has_same_file(const Checkpoint& model, const std::string& name, const OtherFile& file) {
  const auto own = model.files.find(name);
  if (own == model.files.end()) return false;
  const DataPtr first = own->second.open(name), second = file.open(name);
  return first->traits().digest == second->traits().digest ||
         (first->size() == second->size() && first->size() <= kMaxJsonBytes &&
          read_all(*first) == read_all(*second));
}

Json read_object(const Checkpoint& model, std::string_view name) {
  const Json value = model.try_read_json(name);
  return value.is_object() ? value : Json::object();
}

std::string token_text(const Json& token) {
  return token.is_string() ? token.get<std::string>() : text_at(token, "content");
}

std::map<uint64_t, std::string> added_tokens(const Checkpoint& model) {
  std::map<uint64_t, std::string> tokens;
  const Json by_text = read_object(model, kAdded),
             by_id = read_object(model, kSettings).value(kAddedKey, Json::object());
  for (const auto& item : by_text.items())
    if (item.value().is_number_unsigned()) tokens[item.value().get<uint64_t>()] = item.key();
  for (const auto& item : by_id.items())
    if (const auto id = parse_unsigned(item.key())) tokens[*id] = token_text(item.value());
  tokens.erase(tokens.lower_bound(kMaxTokens), tokens.end());
  return tokens;
}

void add_listed_tokens(const Checkpoint& model, Vocabulary& tokens) {
  for (const auto& [id, text] : added_tokens(model)) {
    tokens.resize(std::max<size_t>(tokens.size(), id + 1));
    tokens[id] = token_hash(text);
  }
}

// Returns the tokens of a SentencePiece model, and those that the other files add.
Vocabulary piece_vocabulary(const Checkpoint& model) {
  Vocabulary tokens;
  for (const auto& [name, file] : model.files) {
    sentencepiece::SentencePieceProcessor pieces;
    if (!tokens.empty() || !holds_tokens(name) || !name.ends_with(".model") ||
        !pieces.LoadFromSerializedProto(read_small_file(*file.open(name), name)).ok())
      continue;
    for (int id = 0; id < pieces.GetPieceSize(); ++id)
      tokens.push_back(token_hash(pieces.IdToPiece(id)));
  }
  if (!tokens.empty()) add_listed_tokens(model, tokens);
  return tokens;
}

// The result is empty if it is unknown. A view may carry a tokenizer that graftfs cannot read.
Vocabulary try_vocabulary(const Checkpoint& model) try {
  Tokenizers tokenizers;
  const Vocabulary* listed = tokenizers.vocabulary_of(model);
  return listed != nullptr ? *listed : piece_vocabulary(model);
} catch (const OutOfDescriptors&) {
  throw;
} catch (const Error&) {
  return {};
}

// transformers prefers the older file, unless the settings list the added tokens.
std::string token_in_role(const Checkpoint& model, std::string_view role) {
  const Json settings = read_object(model, kSettings);
  const std::string own = token_text(value_at(settings, role)),
                    older = token_text(value_at(read_object(model, kRoles), role));
  return older.empty() || (settings.contains(kAddedKey) && !own.empty()) ? own : older;
}

std::optional<uint64_t> find_token(const Checkpoint& model, const std::string& text) {
  if (text.empty()) return std::nullopt;
  for (const auto& [id, added] : added_tokens(model))
    if (added == text) return id;
  const Vocabulary vocabulary = try_vocabulary(model);
  const auto found = std::ranges::find(vocabulary, token_hash(text));
  if (found == vocabulary.end()) return std::nullopt;
  return found - vocabulary.begin();
}

}  // namespace tokenizer_set
}  // namespace

bool is_template_file(std::string_view name) {
  return name.starts_with("chat_template.") || name.starts_with("additional_chat_templates/");
}

TokenizerChange::TokenizerChange(Checkpoint& model, const Checkpoint& given)
    : model_(model), given_(given), old_{.files = model.files} {
  using namespace tokenizer_set;
  const std::string text = chat_template_of(given);
  changes_template_ = !text.empty() && text != chat_template_of(model);

  if (std::ranges::all_of(given.files, [&](const auto& file) {
        return !holds_tokens(file.first) || has_same_file(model, file.first, file.second);
      }))
    return;
  // Each version of transformers saves the same tokens in other bytes and other files.
  old_tokens_ = try_vocabulary(model);
  new_tokens_ = try_vocabulary(given);
  if (old_tokens_.empty() || new_tokens_.empty()) {
    changes_vocabulary_ = std::ranges::any_of(given.files, [&](const auto& file) {
      return holds_tokens(file.first) && !has_same_file(model, file.first, file.second) &&
             (model.files.contains(file.first) || is_one_of(file.first, {kWhole, kAdded}));
    });
    return;
  }
  size_t differing = 0;
  for (size_t id = 0; id < new_tokens_.size(); ++id)
    differing +=
        new_tokens_[id] != 0 && (id >= old_tokens_.size() || old_tokens_[id] != new_tokens_[id])
            ? 1
            : 0;
  // A file such as tokenizer.model alone knows nothing of the few tokens that a finetune renamed.
  const bool is_bare = std::ranges::none_of(given.files, [](const auto& file) {
    return is_one_of(file.first, {kWhole, kAdded, kSettings});
  });
  changes_vocabulary_ = given.files.contains(kWhole)
                            ? old_tokens_ != new_tokens_
                            : differing > (is_bare ? old_tokens_.size() / 20 : 0);
}

bool TokenizerChange::changes_token(std::string_view role) const {
  const std::string text = tokenizer_set::token_in_role(given_, role);
  return !text.empty() && text != tokenizer_set::token_in_role(old_, role);
}

std::optional<uint64_t> TokenizerChange::count_past_rows() const {
  const auto rows = ModelLayout(model_).count(Setting::VocabularySize);
  if (!rows || new_tokens_.size() <= std::max<uint64_t>(*rows, old_tokens_.size()))
    return std::nullopt;
  return new_tokens_.size();
}

void TokenizerChange::apply() {
  for (const auto& [name, file] : given_.files)
    if (is_tokenizer_file(name)) model_.files[name] = file;
  replace_vocabulary();
  replace_settings();
  replace_templates();
}

void TokenizerChange::replace_vocabulary() {
  using namespace tokenizer_set;
  if (!changes_vocabulary_) return;
  const bool is_whole = std::ranges::any_of(given_.files, [](const auto& file) {
    return holds_tokens(file.first) && !is_one_of(file.first, {kAdded, "merges.txt"});
  });
  if (is_whole)
    std::erase_if(model_.files, [&](const auto& file) {
      const bool is_other_half = file.first == "merges.txt" && given_.files.contains("vocab.json");
      return holds_tokens(file.first) && !given_.files.contains(file.first) && !is_other_half;
    });
  // Without this list, transformers takes the added tokens from the new files.
  if (Json settings = read_object(model_, kSettings);
      !given_.files.contains(kSettings) &&
      (given_.files.contains(kWhole) || given_.files.contains(kAdded)) &&
      settings.erase(kAddedKey) > 0)
    model_.write_json(settings, kSettings);
}

void TokenizerChange::replace_settings() {
  using namespace tokenizer_set;
  Json settings = read_object(model_, kSettings);
  const Json roles = read_object(model_, kRoles);
  if (given_.files.contains(kSettings) == given_.files.contains(kRoles)) return;
  bool agree = true, has_roles = false;
  for (const auto& item : roles.items())
    agree &= !item.key().ends_with("_token") ||
             token_text(item.value()) == token_text(settings.value(item.key(), Json()));
  for (const auto& item : settings.items())
    has_roles |= item.key().ends_with("_token") && !token_text(item.value()).empty();

  if (given_.files.contains(kSettings)) {
    if (has_roles && (!agree || changes_vocabulary_)) model_.files.erase(std::string(kRoles));
  } else if (!agree && !settings.empty()) {
    for (const auto& item : roles.items())
      if (item.key().ends_with("_token")) settings[item.key()] = token_text(item.value());
    model_.write_json(settings, kSettings);
  }
}

void TokenizerChange::replace_templates() {
  using namespace tokenizer_set;
  if (changes_template_)
    std::erase_if(model_.files, [&](const auto& file) {
      return is_template_file(file.first) && !given_.files.contains(file.first);
    });
  // The model's only template may have been in the settings that were replaced.
  const Json own = read_object(old_, kSettings).value(kTemplateKey, Json());
  Json settings = read_object(model_, kSettings);
  if (own.is_null() || settings.empty() || !chat_template_of(model_).empty() ||
      !settings.value(kTemplateKey, Json()).is_null())
    return;
  settings[kTemplateKey] = own;
  model_.write_json(settings, kSettings);
}

void TokenizerChange::follow_end_token(Diagnostics& diagnostics) {
  using namespace tokenizer_set;
  const std::string text = token_in_role(model_, kEndRole), old = token_in_role(old_, kEndRole);
  if (text.empty() || (text == old && !changes_vocabulary_) ||
      !model_.files.contains(kConfigFile) || ModelLayout(model_).predicts_tokens() == false)
    return;
  const std::optional<uint64_t> id = find_token(model_, text);
  if (!id) {
    if (!old.empty() && text != old)
      diagnostics.report(code::kEndToken,
                         "the new tokenizer ends with '{:.100}', but its files give no id for "
                         "that, so generation would not stop there; save it with a tokenizer.json",
                         text);
    return;
  }
  std::vector<uint64_t> ids = generation_ends(model_).ids;
  if (std::ranges::count(ids, *id) > 0 || (text == old && id == find_token(old_, old))) return;
  // An id that now stands for another token must not end the text.
  std::erase_if(ids, [&](uint64_t each) {
    return each < std::min(old_tokens_.size(), new_tokens_.size()) &&
           old_tokens_[each] != new_tokens_[each];
  });
  ids.insert(ids.begin(), *id);
  set_end_tokens(model_, ids);
  diagnostics.report(code::kStepNote, "generation now stops at {:.100}", text);
}

Names tokenizer_file_names(const Checkpoint& model) {
  Names names;
  for (const auto& file : model.files)
    if (is_tokenizer_file(file.first)) names.push_back(file.first);
  return names;
}

void point_to_files(Diagnostic& diagnostic, const Checkpoint& saved, const Names& names) {
  if (names.empty()) return;
  diagnostic.until({"files", "config"}, names);
  const auto span = saved.files.at(names[0]).open(names[0])->as_span();
  if (!span || !span->file->facts().label.ends_with("/" + names[0])) return;
  std::string folder = span->file->facts().label;
  folder.resize(folder.size() - names[0].size() - 1);
  const std::string step =
      Json{{"from", folder}, {"keep", names}}.dump(-1, ' ', false, Json::error_handler_t::replace);
  diagnostic.text += fmt::format("; `files: {}` takes the saved one", step);
  diagnostic.mended_by(further_step("files", step));
}

void check_token_rows(const Checkpoint& model, const ModelLayout& layout,
                      Diagnostics& diagnostics) {
  const auto rows = layout.count(Setting::VocabularySize);
  if (!model.has_new_tokens || !rows) return;
  if (const size_t tokens = tokenizer_set::try_vocabulary(model).size(); tokens > *rows)
    diagnostics.report(code::kTokenCount,
                       "the tokenizer has {}, but the model has rows for {}, so the others stop "
                       "it; `resize` the embedding and the head, or bring another tokenizer",
                       count_of(tokens, "token"), *rows);
}

void take_end_tokens(Checkpoint& model, const Checkpoint& given) {
  if (!given.files.contains(kGenerationConfigFile)) return;
  std::vector<uint64_t> ids = generation_ends(model).ids;
  for (const uint64_t id : generation_ends(given).ids) append_new(ids, id);
  set_end_tokens(model, ids);
}

Vocabulary whole_vocabulary(const Checkpoint& model) {
  Vocabulary tokens = tokenizer_set::try_vocabulary(model);
  if (!tokens.empty()) tokenizer_set::add_listed_tokens(model, tokens);
  return tokens;
}

std::string special_token_text(const Checkpoint& model, std::string_view role) {
  return tokenizer_set::token_in_role(model, role);
}

std::optional<uint64_t> special_token_id(const Checkpoint& model, std::string_view role) {
  return tokenizer_set::find_token(model, tokenizer_set::token_in_role(model, role));
}

}  // namespace graftfs
