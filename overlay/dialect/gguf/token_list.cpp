#include "overlay/dialect/gguf/token_list.h"

#include <re2/re2.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "codec/safetensors.h"
#include "overlay/model/tokenizer.h"

namespace graftfs {
namespace {

// llama.cpp's converter gives this score.
constexpr float kUnusedScore = -10000;

class TokenReader {
 public:
  TokenReader(const Checkpoint& model, uint64_t count) : model_(model) {
    if (count > kMaxTokens)
      fail("the vocabulary is over the limit of {}", count_of(kMaxTokens, "token"));
    list_.tokens.resize(count);
  }

  TokenList read() && {
    const bool has_json = read_file("tokenizer.json", &TokenReader::parse_document);
    TokenizerSettings settings = read_tokenizer_settings(model_, list_.structure);
    if (!has_json) read_older_files();
    list_.settings = std::move(settings);
    if (has_json) choose_kind();
    if (past_count_ && list_.kind == TokenizerKind::ByteLevel)
      fail("the tokenizer has the id {}, but vocab_size is {}", *past_count_, list_.tokens.size());
    if (past_count_ && !list_.settings.added.contains(*past_count_))
      list_.differs(
          fmt::format("it has the id {}, but vocab_size is {}", *past_count_, list_.tokens.size()));
    return std::move(list_);
  }

 private:
  using Parse = void (TokenReader::*)(const std::string& text, const std::string& origin);

  bool read_file(const std::string& name, Parse parse) {
    const auto file = model_.files.find(name);
    if (file == model_.files.end()) return false;
    const DataPtr data = file->second.open(name);
    const std::string text = read_small_file(*data, data->origin());
    if (text.starts_with(kLfsPointerStart))
      fail("{}: this is a Git LFS pointer; fetch the file with `git lfs pull`", data->origin());
    (this->*parse)(text, data->origin());
    return true;
  }

  void read_older_files() {
    if (read_file("tokenizer.model", &TokenReader::parse_pieces)) {
      const size_t count = list_.tokens.size();
      list_ = std::move(pieces_);
      if (list_.tokens.size() > count) past_count_ = count;
      list_.tokens.resize(count);
    } else if (!read_file("vocab.json", &TokenReader::parse_vocabulary) ||
               !read_file("merges.txt", &TokenReader::parse_merges)) {
      fail(
          "GGUF holds the tokenizer, but the model has no tokenizer.json or tokenizer.model; add "
          "one with `files`");
    }
  }

  bool has_byte_level_step(const char* component) const {
    return std::ranges::any_of(
        tokenizer_steps(list_.structure, component),
        [](const nlohmann::json& step) { return step.value("type", "") == "ByteLevel"; });
  }

  void choose_kind() {
    const nlohmann::json model = list_.structure.value("model", nlohmann::json::object());
    // The oldest files name no type.
    const std::string type = model.value("type", unigrams_ > 0          ? "Unigram"
                                                 : list_.merges.empty() ? ""
                                                                        : "BPE");
    if (type != "BPE" && type != "Unigram")
      fail(
          "tokenizer.json is neither byte-level BPE nor in SentencePiece's style, and graftfs "
          "converts only those");
    if (type == "BPE" && (has_byte_level_step("pre_tokenizer") || has_byte_level_step("decoder")))
      return;
    for (Token& token : list_.tokens)
      if (is_byte_token(token.text)) token.type = TokenType::Byte;
    list_.kind = type == "BPE" ? TokenizerKind::Pieces : TokenizerKind::Unigram;
    if (list_.kind == TokenizerKind::Unigram) {
      if (const nlohmann::json id = model.value("unk_id", nlohmann::json());
          id.is_number_unsigned() && id < list_.tokens.size())
        list_.tokens[list_.unknown_id.emplace(id)].type = TokenType::Unknown;
    } else if (read_file("tokenizer.model", &TokenReader::parse_pieces) && pieces_agree()) {
      list_.tokens = std::move(pieces_.tokens);
      list_.has_scores = true;
    }
  }

  // transformers reads tokenizer.json, which may have been extended after tokenizer.model was made.
  bool pieces_agree() {
    pieces_.tokens.resize(list_.tokens.size());
    for (size_t id = 0; id < list_.tokens.size(); ++id)
      if (pieces_.tokens[id].text != list_.tokens[id].text && !list_.settings.added.contains(id))
        return false;
    return pieces_.kind == TokenizerKind::Pieces && pieces_.diagnostics.all.empty();
  }

  void put_plain(const Json& id, const std::string& text) {
    if (!id.is_number_unsigned()) fail("the id of the token '{:.100}' is not a whole number", text);
    if (id < list_.tokens.size())
      list_.tokens[id] = {text};
    else if (!past_count_)
      past_count_ = id;
  }

  // Each entry of a Unigram vocabulary is a text and then its score.
  void put_unigram_part(const Json& part) {
    if (part.is_string())
      put_plain(unigrams_++, part);
    else if (unigrams_ > 0 && unigrams_ <= list_.tokens.size())
      list_.tokens[unigrams_ - 1].score = part;
  }

  void add_merge_part(std::string part, bool is_first) {
    // A space separates the parts, so one inside a part becomes byte-level BPE's symbol for it.
    if (contains(part, " ")) RE2::GlobalReplace(&part, " ", "Ġ");
    is_first ? list_.merges.emplace_back(part + ' ') : list_.merges.back() += part;
  }

  // The vocabulary and merges are streamed, since as a JSON document they would take ten times the
  // file's size.
  void parse_document(const std::string& text, const std::string& origin) {
    size_t parts = 0;
    list_.structure = parse_json(text, origin, [&](auto keys, const Json& value) {
      if (keys.size() < 3 || keys[0] != "model") return false;
      if (keys[1] == "vocab" && keys.size() == 3 && !value.is_structured())
        put_plain(value, keys[2]);
      if (keys[1] == "vocab" && keys.size() == 4) put_unigram_part(value);
      if (keys[1] == "merges" && keys.size() == 3 && !value.is_structured())
        list_.merges.push_back(value);
      if (keys[1] == "merges" && keys.size() == 4) add_merge_part(value, parts++ % 2 == 0);
      return true;
    });
  }

  void parse_pieces(const std::string& bytes, const std::string& origin) {
    pieces_ = with_context(origin, [&] { return read_piece_model(bytes); });
  }

  void parse_vocabulary(const std::string& text, const std::string& origin) {
    parse_json(text, origin, [&](auto keys, const Json& id) {
      if (keys.size() == 1) put_plain(id, keys[0]);
      return true;
    });
  }

  void parse_merges(const std::string& bytes, const std::string& origin) {
    const std::string text = with_context(origin, [&] { return as_text_file(bytes); });
    for (const std::string_view line : split_at(text, "\n"))
      if (contains(line, " ") && !line.starts_with("#version")) list_.merges.emplace_back(line);
  }

  const Checkpoint& model_;
  TokenList list_;
  TokenList pieces_;  // From tokenizer.model.
  uint64_t unigrams_ = 0;
  std::optional<uint64_t> past_count_;
};

// llama.cpp aborts on a text that is there twice, so a repeat becomes an unused row like any gap.
void fill_unused_rows(TokenList& list) {
  const auto ids = list.ids_by_text();
  bool has_repeat = false;
  for (size_t id = 0; id < list.tokens.size(); ++id) {
    Token& token = list.tokens[id];
    if (!token.text.empty()) {
      if (ids.at(token.text) == id) continue;
      if (!std::exchange(has_repeat, true))
        list.differs(fmt::format("it has two ids for '{:.100}'", token.text));
    }
    token = {fmt::format("[PAD{}]", id), kUnusedScore, TokenType::Unused};
  }
}

}  // namespace

void TokenList::differs(std::string_view cause) {
  diagnostics.report(code::kTokenizerStructure,
                     "llama.cpp would give other tokens than the model's tokenizer, since {}",
                     cause);
}

std::unordered_map<std::string_view, uint64_t> TokenList::ids_by_text() const {
  std::unordered_map<std::string_view, uint64_t> ids(tokens.size());
  for (size_t id = 0; id < tokens.size(); ++id)
    if (!tokens[id].text.empty()) ids.emplace(tokens[id].text, id);
  return ids;
}

TokenList read_token_list(const Checkpoint& model, std::string_view model_type, uint64_t count) {
  TokenList list = TokenReader(model, count).read();
  match_structure(list, model_type);
  put_added_tokens(list, model_type);
  fill_unused_rows(list);
  return list;
}

bool is_marker_token(std::string_view text) {
  // Code Llama's markers begin with a space.
  if (text.starts_with(kSpacePiece)) text.remove_prefix(kSpacePiece.size());
  return text.size() > 2 && ((text.front() == '<' && text.back() == '>') ||
                             (text.front() == '[' && text.back() == ']'));
}

bool is_byte_token(std::string_view text) {
  return text.size() == 6 && text.starts_with("<0x") &&
         text.find_first_not_of("0123456789ABCDEF", 3) == 5 && text.back() == '>';
}

std::vector<std::string_view> utf8_characters(std::string_view text) {
  std::vector<std::string_view> characters;
  for (size_t start = 0, end = 1; start < text.size(); ++end) {
    if (end < text.size() && (static_cast<uint8_t>(text[end]) & 0xC0) == 0x80) continue;
    characters.push_back(text.substr(start, end - start));
    start = end;
  }
  return characters;
}

}  // namespace graftfs
