#include "overlay/dialect/gguf/token_list.h"

#include <re2/re2.h>
#include <sentencepiece_processor.h>

#include <algorithm>
#include <unordered_map>

#include "base/error.h"
#include "base/text.h"
#include "codec/safetensors.h"
#include "overlay/model/tokenizer.h"

namespace graftfs {
namespace {

using Document = nlohmann::json;

constexpr std::string_view kSpacePiece = "▁";
// llama.cpp's converter gives these scores.
constexpr float kAddedScore = -1000, kUnusedScore = -10000;

bool has_step(const Document& structure, const char* component, const auto& test) {
  return std::ranges::any_of(tokenizer_steps(structure, component), test);
}

// Some publishers leave their control tokens unmarked.
bool looks_special(const std::string& text) {
  static const RE2 form(R"((?s)<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\])");
  return RE2::FullMatch(text, form);
}

class TokenReader {
 public:
  TokenReader(const Checkpoint& model, uint64_t count) : model_(model) {
    if (count > kMaxTokens)
      fail("the vocabulary is over the limit of {}", count_of(kMaxTokens, "token"));
    list_.tokens.resize(count);
  }

  TokenList read(const Json& config) && {
    const bool has_json = read_file("tokenizer.json", &TokenReader::parse_document);
    const Document kind = list_.structure.value("model", Document::object());
    const bool is_bpe = kind.value("type", list_.merges.empty() ? "" : "BPE") == "BPE";
    const auto is_byte_level = [](const Document& step) {
      return step.value("type", "") == "ByteLevel";
    };
    list_.is_byte_level = is_bpe && (has_step(list_.structure, "pre_tokenizer", is_byte_level) ||
                                     has_step(list_.structure, "decoder", is_byte_level));
    gather_added_tokens(config);
    const bool falls_back_on_bytes = is_bpe && kind.value("byte_fallback", false);
    if (!list_.is_byte_level) read_file("tokenizer.model", &TokenReader::parse_pieces);
    if (!pieces_.empty() && (!falls_back_on_bytes || pieces_agree())) {
      list_.tokens = std::move(pieces_);
    } else if (has_json && !list_.is_byte_level) {
      if (!falls_back_on_bytes)
        fail(
            "tokenizer.json is neither byte-level BPE nor made from SentencePiece, and graftfs "
            "converts only those");
      score_by_merges();
    } else if (!has_json) {
      list_.is_byte_level = read_file("vocab.json", &TokenReader::parse_vocabulary) &&
                            read_file("merges.txt", &TokenReader::parse_merges);
      if (!list_.is_byte_level)
        fail(
            "GGUF holds the tokenizer, but the model has no tokenizer.json or tokenizer.model; add "
            "one with `files`");
    }
    if (past_count_ && list_.is_byte_level)
      fail("the tokenizer has the id {}, but vocab_size is {}", *past_count_, list_.tokens.size());
    if (has_json) list_.prepends_space = document_prepends_space();
    put_added_tokens();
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

  void put_plain(const Json& id, const std::string& text) {
    if (!id.is_number_unsigned()) fail("the id of the token '{:.100}' is not a whole number", text);
    if (id < list_.tokens.size())
      list_.tokens[id] = {text};
    else
      past_count_ = id;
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
      if (keys[1] == "merges" && keys.size() == 3 && !value.is_structured())
        list_.merges.push_back(value);
      if (keys[1] == "merges" && keys.size() == 4) add_merge_part(value, parts++ % 2 == 0);
      return true;
    });
  }

  void parse_pieces(const std::string& bytes, const std::string& origin) {
    sentencepiece::SentencePieceProcessor pieces;
    if (!pieces.LoadFromSerializedProto(bytes).ok()) fail("{}: not a SentencePiece model", origin);
    for (int id = 0; id < pieces.GetPieceSize(); ++id) {
      const TokenType type = pieces.IsUnknown(id)   ? TokenType::Unknown
                             : pieces.IsControl(id) ? TokenType::Control
                             : pieces.IsUnused(id)  ? TokenType::Unused
                             : pieces.IsByte(id)    ? TokenType::Byte
                                                    : TokenType::Normal;
      pieces_.push_back({pieces.IdToPiece(id), pieces.GetScore(id), type});
    }
    pieces_.resize(list_.tokens.size());
    const std::vector<std::string> sample = pieces.EncodeAsPieces("a");
    list_.prepends_space = !sample.empty() && sample.front().starts_with(kSpacePiece);
  }

  // transformers reads tokenizer.json, which may have been extended after tokenizer.model was made.
  bool pieces_agree() const {
    for (size_t id = 0; id < pieces_.size(); ++id)
      if (pieces_[id].text != list_.tokens[id].text && !added_.contains(id)) return false;
    return true;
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

  // transformers saves no tokenizer.model. llama.cpp joins the pair whose result has the highest
  // score, so the order of the merges gives the scores back.
  void score_by_merges() {
    static const RE2 byte_form("<0x[0-9A-F]{2}>");
    std::unordered_map<std::string_view, Token*> by_text;
    for (Token& token : list_.tokens) {
      token.score = -static_cast<float>(list_.merges.size());
      if (RE2::FullMatch(token.text, byte_form)) token.type = TokenType::Byte;
      by_text.emplace(token.text, &token);
    }
    for (size_t rank = list_.merges.size(); rank-- > 0;) {
      std::erase(list_.merges[rank], ' ');
      if (const auto found = by_text.find(list_.merges[rank]); found != by_text.end())
        found->second->score = -static_cast<float>(rank);
    }
  }

  bool document_prepends_space() const {
    const auto prepends = [](const Document& step) {
      const std::string type = step.value("type", "");
      return type == "Prepend" ||
             (type == "Metaspace" && step.value("prepend_scheme", "") != "never" &&
              step.value("add_prefix_space", true));
    };
    return has_step(list_.structure, "normalizer", prepends) ||
           has_step(list_.structure, "pre_tokenizer", prepends);
  }

  void gather_added_tokens(const Json& config) {
    const Json listed = model_.read_json("added_tokens.json");
    for (const auto& [text, id] : listed.items()) added_[id] = {text, false, false};
    const Json described = config.value("added_tokens_decoder", Json::object());
    for (const auto& [id, token] : described.items())
      added_[parse_unsigned(id).value_or(kMaxTokens)] = {token.at("content"),
                                                         token.value("special", false), true};
    // Where the files disagree on a token, transformers trusts tokenizer.json.
    for (const Document& token : list_.structure.value("added_tokens", Document::array()))
      if (Added& known = added_[token.at("id")];
          !known.is_in_config || token.at("content") != known.text)
        known = {token.at("content"), token.value("special", false), false};
  }

  void put_added_tokens() {
    for (auto& [id, added] : added_) {
      if (id >= list_.tokens.size()) {
        list_.left_out.push_back(added.text);
        continue;
      }
      Token& token = list_.tokens[id];
      const bool is_own = token.type == TokenType::Control || token.type == TokenType::Unknown;
      if (is_own && token.text == added.text && !added.is_in_config) continue;
      const bool is_control = added.is_special || looks_special(added.text);
      if (!is_control) RE2::GlobalReplace(&added.text, std::string(kSpacePiece), " ");
      token = {added.text, kAddedScore, is_control ? TokenType::Control : TokenType::UserDefined};
    }
    for (size_t id = 0; id < list_.tokens.size(); ++id)
      if (list_.tokens[id].text.empty())
        list_.tokens[id] = {fmt::format("[PAD{}]", id), kUnusedScore, TokenType::Unused};
  }

  struct Added {
    std::string text;
    bool is_special, is_in_config;
  };

  const Checkpoint& model_;
  TokenList list_;
  std::vector<Token> pieces_;  // From tokenizer.model.
  std::map<uint64_t, Added> added_;
  std::optional<uint64_t> past_count_;
};

void add_steps(const Document& step, std::vector<Document>& steps) {
  if (!step.is_object()) return;
  if (step.value("type", "") != "Sequence") return steps.push_back(step);
  for (const Document& member : step)
    if (member.is_array())
      for (const Document& inner : member) add_steps(inner, steps);
}

}  // namespace

TokenList read_token_list(const Checkpoint& model, const Json& config, uint64_t count) {
  return TokenReader(model, count).read(config);
}

std::vector<Document> tokenizer_steps(const Document& structure, const char* component) {
  std::vector<Document> steps;
  add_steps(structure.value(component, Document()), steps);
  return steps;
}

}  // namespace graftfs
