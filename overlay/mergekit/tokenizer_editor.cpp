#include "overlay/mergekit/tokenizer_editor.h"

#include <algorithm>
#include <unordered_set>

#include "base/text.h"

namespace graftfs {
namespace {

constexpr const char *kEditedMain = "tokenizer.json", *kEditedConfig = "tokenizer_config.json",
                     *kEditedAdded = "added_tokens.json",
                     *kEditedSpecial = "special_tokens_map.json";

Json object_in_file(const Checkpoint& model, std::string_view file) {
  Json value = model.read_json(file);
  if (!value.is_object()) fail("{}: not a JSON object", file);
  return value;
}

// A token is written as its text, or as an object with that and its flags.
std::string content_of_token(const Json& token) {
  return token.is_string() ? token.get<std::string>() : text_at(token, "content");
}

// The library requires every flag.
Json with_all_flags(const Json& token) {
  Json whole{{"content", content_of_token(token)}};
  for (const char* flag : {"single_word", "lstrip", "rstrip", "normalized", "special"})
    whole[flag] = value_at(token, flag) == true;
  return whole;
}

void each_text_in(const Json& value, const std::function<void(const std::string&)>& visit) {
  if (value.is_string()) visit(value.get_ref<const std::string&>());
  if (value.is_structured())
    for (const Json& item : value) each_text_in(item, visit);
}

// Adding a key through the object would search all the others first.
void append_member(Json& object, const std::string& key, Json value) {
  Json::object_t::Container& members = object.get_ref<Json::object_t&>();
  members.emplace_back(key, std::move(value));
}

}  // namespace

TokenizerEditor::TokenizerEditor(const Checkpoint& model, const Vocabulary& vocabulary,
                                 std::string label)
    : label_(std::move(label)), vocabulary_(vocabulary), kept_(vocabulary.size()) {
  for (uint64_t id = 0; id < vocabulary_.size(); ++id) ids_.emplace(vocabulary_[id], id);
  with_context(label_, [&] {
    main_ = object_in_file(model, kEditedMain);
    config_ = object_in_file(model, kEditedConfig);
    special_tokens_ = object_in_file(model, kEditedSpecial);
    if (!main_.empty()) with_context(kEditedMain, [&] { read_model(); });
    read_added_tokens(model);
  });
}

void TokenizerEditor::read_model() {
  const Json& vocab = value_at(main_, "model.vocab");
  if (!vocab.is_structured()) fail("its model has no vocab");
  for (const auto& item : vocab.items()) {
    const Json& value = item.value();
    if (vocab.is_object() && value.is_number_unsigned())
      pieces_.push_back({value.get<uint64_t>(), item.key()});
    else if (vocab.is_array() && value.is_array() && value.size() == 2 && value[0].is_string() &&
             value[1].is_number())
      pieces_.push_back({pieces_.size(), value[0].get<std::string>(), value[1].get<double>()});
    else
      fail("{:.80} is no entry of a vocab", value.dump());
  }
  std::ranges::stable_sort(pieces_, {}, &Piece::id);
  for (const Json& merge : value_at(main_, "model.merges")) {
    const std::string text = merge.is_string() ? merge.get<std::string>() : "";
    if (const size_t space = text.find(' '); space != std::string::npos)
      merges_.emplace_back(text.substr(0, space), text.substr(space + 1));
    else if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string())
      merges_.emplace_back(merge[0].get<std::string>(), merge[1].get<std::string>());
    else
      fail("{:.80} is no merge", merge.dump());
  }
}

// A later file overrules an earlier one, as in transformers.
void TokenizerEditor::read_added_tokens(const Checkpoint& model) {
  const auto put = [&](const Json& id, const Json& token) {
    if (id.is_number_unsigned()) added_[id.get<uint64_t>()] = with_all_flags(token);
  };
  const Json listed = object_in_file(model, kEditedAdded);
  for (const auto& item : listed.items()) put(item.value(), item.key());
  for (const Json& token : value_at(main_, "added_tokens")) put(value_at(token, "id"), token);
  for (const auto& item : value_at(config_, "added_tokens_decoder").items())
    if (const auto id = parse_unsigned(item.key())) put(*id, item.value());
}

std::vector<TokenizerEditor::Named> TokenizerEditor::named_tokens() const {
  std::vector<Named> named;
  for (const Json* settings : {&config_, &special_tokens_}) {
    for (const auto& [key, value] : settings->get_ref<const Json::object_t&>()) {
      if (key.ends_with("_token"))
        named.push_back({content_of_token(value), is_one_of(key, {"bos_token", "eos_token"})});
      if (key.ends_with("_special_tokens") && value.is_object())
        for (const Json& token : value) named.push_back({content_of_token(token), false});
    }
  }
  named.push_back({text_at(main_, "padding.pad_token"), false});
  each_text_in(value_at(main_, "post_processor"), [&](const std::string& text) {
    named.push_back({text, true});
  });
  return named;
}

uint64_t TokenizerEditor::least_size() const {
  if (!main_.empty()) return 0;
  uint64_t size = vocabulary_.size();
  while (size > 0 && (vocabulary_[size - 1] == 0 || added_.contains(size - 1))) --size;
  return size;
}

void TokenizerEditor::truncate(uint64_t size) {
  if (size >= vocabulary_.size()) return;
  is_changed_ = true;
  vocabulary_.resize(kept_ = size);
  std::erase_if(ids_, [&](const auto& entry) { return entry.second >= size; });
  added_.erase(added_.lower_bound(size), added_.end());
  if (std::erase_if(pieces_, [&](const Piece& piece) { return piece.id >= size; }) == 0) return;
  is_model_changed_ = true;
  std::erase_if(merges_, [&](const Merge& merge) {
    return !ids_.contains(token_hash(merge.first)) || !ids_.contains(token_hash(merge.second)) ||
           !ids_.contains(token_hash(joined(merge)));
  });
}

// A piece means the same in two tokenizers only if they agree in this. Old files state no type.
Json TokenizerEditor::spelling() const {
  return Json::array({value_at(main_, "model.merges").is_array(),
                      text_at(main_, "model.continuing_subword_prefix"),
                      text_at(main_, "model.end_of_word_suffix"),
                      value_at(main_, "model.vocab").is_array(),
                      contains(value_at(main_, "pre_tokenizer").dump(), "ByteLevel")});
}

std::string TokenizerEditor::joined(const Merge& merge) const {
  const std::string prefix = text_at(main_, "model.continuing_subword_prefix");
  return merge.first + merge.second.substr(merge.second.starts_with(prefix) ? prefix.size() : 0);
}

uint64_t TokenizerEditor::id_for(const std::string& text) {
  const auto [place, is_new] = ids_.emplace(token_hash(text), vocabulary_.size());
  if (is_new) vocabulary_.push_back(place->first);
  return place->second;
}

void TokenizerEditor::add(Json token) {
  const uint64_t id = id_for(content_of_token(token));
  is_changed_ |= added_.emplace(id, std::move(token)).second;
}

void TokenizerEditor::add_token(const std::string& text) {
  if (!ids_.contains(token_hash(text))) add(with_all_flags(text));
}

// mergekit makes an added token of each new piece, which then splits any word that contains it, or
// never matches. Here it stays a piece, and brings the merges that make it.
void TokenizerEditor::add_tokens_of(const TokenizerEditor& other, uint64_t rows,
                                    Diagnostics& diagnostics) {
  const bool is_alike = spelling() == other.spelling();
  const uint64_t first_new = vocabulary_.size();
  bool has_reported = false;
  for (uint64_t id = 0; id < std::min<uint64_t>(rows, other.vocabulary_.size()); ++id) {
    if (const auto token = other.added_.find(id); token != other.added_.end()) {
      add(token->second);
      continue;
    }
    if (other.vocabulary_[id] == 0 || ids_.contains(other.vocabulary_[id])) continue;
    const auto piece = std::ranges::lower_bound(other.pieces_, id, {}, &Piece::id);
    if (main_.empty() || piece == other.pieces_.end() || piece->id != id)
      fail(
          "{} has no tokenizer.json, which a union of these vocabularies needs; save its "
          "tokenizer with transformers",
          main_.empty() ? label_ : other.label_);
    if (is_alike) {
      pieces_.push_back({id_for(piece->text), piece->text, piece->score});
      is_changed_ = is_model_changed_ = true;
      continue;
    }
    add_token(piece->text);
    if (!std::exchange(has_reported, true))
      diagnostics.report(code::kTokenizerStructure,
                         "the tokenizers of {} and {} are of different kinds, so a token such as "
                         "'{}' has no place in a union; as the source, give `base` or a model",
                         label_, other.label_, piece->text);
  }
  if (!is_alike || pieces_.empty() || pieces_.back().id < first_new) return;
  std::unordered_map<std::string_view, bool> is_new;
  for (const Piece& piece : pieces_) is_new[piece.text] = piece.id >= first_new;
  for (const Merge& merge : other.merges_) {
    const std::array found{is_new.find(merge.first), is_new.find(merge.second),
                           is_new.find(joined(merge))};
    if (std::ranges::count(found, is_new.end()) == 0 &&
        std::ranges::any_of(found, [](const auto& each) { return each->second; }))
      merges_.push_back(merge);
  }
}

// The library numbers added tokens from the model's size on, unless the model has them too.
void TokenizerEditor::write_model() {
  std::unordered_set<uint64_t> taken;
  for (const Piece& piece : pieces_) taken.insert(piece.id);
  for (const auto& [id, token] : added_)
    if (!taken.contains(id)) pieces_.push_back({id, content_of_token(token)});
  std::ranges::stable_sort(pieces_, {}, &Piece::id);

  Json& vocab = main_["model"]["vocab"];
  vocab.clear();
  for (const auto& [id, text, score] : pieces_) {
    if (vocab.is_object())
      append_member(vocab, text, id);
    else if (id == vocab.size())
      vocab.push_back(Json::array({text, score}));
    else
      fail("{}: its tokenizer has no token with the id {}", label_, vocab.size());
  }
  if (!value_at(main_, "model.merges").is_array()) return;
  Json& merges = main_["model"]["merges"];
  // Older releases of the library read only texts.
  const bool as_texts = !merges.empty() && merges[0].is_string() &&
                        std::ranges::none_of(merges_, [](const Merge& merge) {
                          return contains(merge.first + merge.second, " ");
                        });
  merges.clear();
  for (const auto& [left, right] : merges_)
    merges.push_back(as_texts ? Json(fmt::format("{} {}", left, right))
                              : Json::array({left, right}));
}

void TokenizerEditor::write_added_tokens(Checkpoint& model) {
  const Json listed_before = object_in_file(model, kEditedAdded);
  Json entries = Json::array(), decoder = Json::object(), listed = Json::object();
  for (const auto& item : listed_before.items())
    if (item.value() < kept_) append_member(listed, item.key(), item.value());
  for (const auto& [id, token] : added_) {
    entries.emplace_back(Json{{"id", id}}).update(token);
    append_member(decoder, std::to_string(id), token);
    if (id >= kept_) append_member(listed, content_of_token(token), id);
  }
  if (!main_.empty()) main_["added_tokens"] = std::move(entries);
  // SentencePiece's file and vocab.json have no place for added tokens.
  const bool has_decoder = config_.contains("added_tokens_decoder");
  if (has_decoder) config_["added_tokens_decoder"] = std::move(decoder);
  if (model.files.contains(kEditedAdded) ||
      (!has_decoder && (main_.empty() || model.files.contains("tokenizer.model"))))
    model.write_json(listed, kEditedAdded);

  // transformers would add a token again that one of these lists still has.
  for (const auto& [file, settings] :
       {std::pair{kEditedConfig, &config_}, {kEditedSpecial, &special_tokens_}}) {
    for (auto& [key, value] : settings->get_ref<Json::object_t&>())
      if (key.ends_with("_special_tokens") && value.is_array())
        std::erase_if(value.get_ref<Json::array_t&>(), [&](const Json& token) {
          return !ids_.contains(token_hash(content_of_token(token)));
        });
    if (model.files.contains(file)) model.write_json(*settings, file);
  }
}

void TokenizerEditor::write(Checkpoint& model) && {
  if (!is_changed_) return;
  const bool has_gaps = std::ranges::count(vocabulary_, 0) > 0;
  if (!main_.empty() && (is_model_changed_ || has_gaps)) write_model();
  // A loader that prefers one of these files would miss the change.
  std::erase_if(model.files, [&](const auto& file) {
    const std::string& name = file.first;
    return name == "tekken.json" || (is_model_changed_ && is_tokenizer_file(name) &&
                                     (contains(name, ".model") ||
                                      is_one_of(name, {"vocab.json", "vocab.txt", "merges.txt"})));
  });
  write_added_tokens(model);
  if (main_.empty()) return;
  OtherFile& file = model.files.at(kEditedMain);
  file = {nullptr, inline_data(dump_json(main_), file.open(kEditedMain)->traits().mode)};
}

}  // namespace graftfs
