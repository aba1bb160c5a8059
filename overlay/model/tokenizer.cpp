#include "overlay/model/tokenizer.h"

#include <re2/re2.h>
#include <xxhash.h>

#include <sstream>
#include <unordered_map>

#include "base/error.h"
#include "base/text.h"
#include "overlay/model/tokenizer_settings.h"

namespace graftfs {
namespace {

void put_token(Vocabulary& vocabulary, uint64_t id, std::string_view token) {
  if (id >= kMaxTokens) fail("the token id {} is past the limit of {}", id, kMaxTokens);
  if (id >= vocabulary.size()) vocabulary.resize(id + 1);
  vocabulary[id] = token_hash(token);
}

// Takes the tokens from any of a tokenizer's JSON files. The merges are most of tokenizer.json, and
// would take ten times its size as a document.
class TokenFinder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  TokenFinder(Vocabulary& vocabulary, bool is_plain_map)
      : vocabulary_(vocabulary), is_plain_map_(is_plain_map) {}

  bool number_unsigned(uint64_t number) override {
    if (is_plain_map_ ? keys_.size() == 1 : is_in_vocab(3))
      put_token(vocabulary_, number, keys_.back());
    if (is_in_added_token("id")) added_id_ = number;
    return true;
  }

  bool string(std::string& text) override {
    if (is_in_vocab(4)) put_token(vocabulary_, unigrams_++, text);
    if (is_in_added_token("content")) added_text_ = text;
    if (keys_.size() == 3 && keys_[0] == "added_tokens_decoder" && keys_[2] == "content")
      if (const auto id = parse_unsigned(keys_[1])) put_token(vocabulary_, *id, text);
    return true;
  }

  bool key(std::string& text) override {
    keys_.back() = text;
    return true;
  }

  bool start_object(size_t /*size*/) override {
    if (keys_.size() == kMaxNesting) fail("it is nested over {} deep", kMaxNesting);
    keys_.emplace_back();
    return true;
  }

  bool end_object() override {
    if (added_id_ && added_text_)
      put_token(vocabulary_, *std::exchange(added_id_, {}), *std::exchange(added_text_, {}));
    keys_.pop_back();
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    fail("invalid JSON at byte {}", position);
  }

  bool start_array(size_t size) override { return start_object(size); }
  bool end_array() override { return end_object(); }
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(int64_t /*number*/) override { return true; }
  bool number_float(double /*number*/, const std::string& /*text*/) override { return true; }
  bool binary(binary_t& /*bytes*/) override { return true; }

 private:
  bool is_in_vocab(size_t depth) const {
    return keys_.size() == depth && keys_[0] == "model" && keys_[1] == "vocab";
  }
  bool is_in_added_token(std::string_view field) const {
    return keys_.size() == 3 && keys_[0] == "added_tokens" && keys_[2] == field;
  }

  Vocabulary& vocabulary_;
  bool is_plain_map_;              // The file maps tokens to ids, as vocab.json does.
  std::vector<std::string> keys_;  // The path to the value. A list has an empty key.
  uint64_t unigrams_ = 0;
  std::optional<uint64_t> added_id_;
  std::optional<std::string> added_text_;
};

void add_tokens(std::string_view file, const std::string& text, Vocabulary& vocabulary) {
  if (file.ends_with(".json")) {
    TokenFinder finder(vocabulary, !file.starts_with("tokenizer"));
    nlohmann::json::sax_parse(text, &finder);
    return;
  }
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);)
    put_token(vocabulary, vocabulary.size(), line.substr(0, line.find('\r')));
}

// Returns the main vocabulary file, followed by the files that add tokens.
std::vector<std::pair<std::string_view, DataPtr>> vocabulary_files(const Checkpoint& model) {
  std::vector<std::pair<std::string_view, DataPtr>> files;
  const auto take = [&](std::string_view name) {
    const auto file = model.files.find(name);
    if (file != model.files.end()) files.emplace_back(name, file->second.open(file->first));
    return file != model.files.end();
  };
  if (!take("tokenizer.json") && !take("vocab.json") && !take("vocab.txt")) return {};
  take("added_tokens.json");
  take(kTokenizerConfigFile);
  return files;
}

}  // namespace

bool is_tokenizer_file(std::string_view name) {
  static const RE2 form(
      R"((?s)(tokenizer|tokenization_|chat_template\.|additional_chat_templates/|sentencepiece).*)"
      R"(|(added_tokens|special_tokens_map|vocab|tekken)\.json|(vocab|merges)\.txt|spiece\.model)"
      R"(|[^/]*tiktoken[^/]*)");
  return RE2::FullMatch({name.data(), name.size()}, form);
}

std::string chat_template_of(const Checkpoint& model) try {
  return tokenizer_chat_templates(model)["default"];
} catch (const Json::exception&) {
  return "";
}

uint64_t token_hash(std::string_view token) {
  return std::max<uint64_t>(1, XXH3_64bits(token.data(), token.size()));
}

const Vocabulary* Tokenizers::vocabulary_of(const Checkpoint& model) {
  const auto files = vocabulary_files(model);
  if (files.empty()) return nullptr;
  Hasher identity, content;
  for (const auto& [name, data] : files) identity.add(name).add(data->traits().digest);
  const Vocabulary*& known = by_identity_[identity.finish()];
  if (known != nullptr) return known;

  std::vector<std::string> texts;
  for (const auto& [name, data] : files)
    content.add(name).add(texts.emplace_back(read_small_file(*data, data->origin())));
  const Digest key = content.finish();
  if (!by_content_.contains(key)) {
    Vocabulary vocabulary;
    for (size_t i = 0; i < files.size(); ++i)
      with_context(files[i].second->origin(),
                   [&] { add_tokens(files[i].first, texts[i], vocabulary); });
    by_content_.emplace(key, std::move(vocabulary));
  }
  return known = &by_content_.at(key);
}

const std::vector<TokenRun>& Tokenizers::runs(const Vocabulary& own, const Vocabulary& other,
                                              uint64_t other_rows) {
  const auto [place, is_new] = runs_.try_emplace({&own, &other, other_rows});
  std::vector<TokenRun>& found = place->second;
  if (!is_new) return found;
  const uint64_t known = std::min<uint64_t>(other.size(), other_rows);
  std::unordered_map<uint64_t, uint64_t> ids;  // Filled once a token is not at its own id.
  for (uint64_t id = 0; id < own.size(); ++id) {
    std::optional<uint64_t> other_id;
    if (id < known && own[id] == other[id]) {
      other_id = id;
    } else if (own[id] != 0) {
      if (ids.empty())
        for (uint64_t each = 0; each < known; ++each) ids[other[each]] = each;
      if (const auto match = ids.find(own[id]); match != ids.end()) other_id = match->second;
    }
    const auto continues = [&](const TokenRun& run) {
      return run.other_id ? other_id == *run.other_id + run.count : !other_id;
    };
    if (found.empty() || !continues(found.back())) found.push_back({id, 0, other_id});
    ++found.back().count;
  }
  return found;
}

}  // namespace graftfs
