// llama.cpp cuts control and user-defined tokens out of the raw text, the longest first, and starts
// afresh after each. An added token that needs more than that is refused. The one exception is the
// space that llama.cpp puts after a marker, as it does for Llama 2 and Mistral from any converter.

#include <re2/re2.h>

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "overlay/dialect/gguf/token_list.h"

namespace graftfs {
namespace {

// llama.cpp's converter gives this score.
constexpr float kAddedScore = -1000;
constexpr size_t kLongestOverlap = 64;

// Some publishers leave their control tokens unmarked.
bool looks_special(const std::string& text) {
  static const RE2 form(R"((?s)<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\])");
  return RE2::FullMatch(text, form);
}

bool repeats_one_byte(std::string_view text) {
  return text.find_first_not_of(text.front()) == std::string_view::npos;
}

class AddedTokenPlacer {
 public:
  AddedTokenPlacer(TokenList& list, std::string_view model_type)
      : list_(list), rules_(list.rules), added_(list.settings.added), model_type_(model_type) {}

  void place() {
    leave_out_rowless();
    add_named_tokens();
    add_whole_pieces();
    check_stripping();
    for (const auto& [id, added] : added_) put(id, added);
    check_overlaps();
    check_order_of_matching();
    for (const auto& [cause, text] : faults_)
      list_.differs(fmt::format("its added token '{:.100}' {}", text, cause));
    if (rules_.prefix == SpacePrefix::AtStart ||
        (rules_.prefix != SpacePrefix::Never && has_marker_piece_))
      list_.diagnostics.report(
          code::kStepNote,
          "llama.cpp puts a space after each special token, where transformers may not");
  }

 private:
  // Only the first token with each fault is named.
  void refuse(std::string_view text, std::string_view cause) { faults_.emplace(cause, text); }

  void leave_out_rowless() {
    const auto first = added_.lower_bound(list_.tokens.size());
    if (first == added_.end()) return;
    list_.diagnostics.report(code::kStepNote, "left out {} past vocab_size, such as '{:.100}'",
                             count_of(std::distance(first, added_.end()), "added token"),
                             first->second.text);
    added_.erase(first, added_.end());
  }

  void add_named_tokens() {
    const auto ids = list_.ids_by_text();
    for (const std::string& text : list_.settings.named_tokens())
      if (const auto id = ids.find(text);
          id != ids.end() && list_.tokens[id->second].type == TokenType::Normal)
        added_.try_emplace(id->second, AddedToken{text, true});
  }

  // Whether the text is one character that no longer token holds, so that nothing merges with it.
  bool stands_alone(const std::string& text) {
    if (utf8_characters(text).size() != 1 || text == " " || text == kSpacePiece) return false;
    if (!merging_) {
      merging_.emplace();
      for (size_t id = 0; id < list_.tokens.size(); ++id) {
        const Token& token = list_.tokens[id];
        if (token.type != TokenType::Normal || is_marker_token(token.text)) continue;
        if (const auto characters = utf8_characters(token.text); characters.size() > 1)
          for (const std::string_view character : characters) merging_->emplace(character);
      }
    }
    return !merging_->contains(text);
  }

  void add_whole_pieces() {
    static const RE2 plain_ascii("[!-~]+");
    for (const uint64_t id : list_.whole_pieces) {
      if (id >= list_.tokens.size()) break;
      const std::string& text = list_.tokens[id].text;
      if (list_.kind == TokenizerKind::Unigram) {
        // Its score makes it win. But unlike a plain token, it is spared by the normalizer.
        if (!rules_.charsmap.empty() && !RE2::FullMatch(text, plain_ascii))
          refuse(text, "is a user-defined piece, which is not normalized");
      } else if (!stands_alone(text)) {
        added_.try_emplace(id, AddedToken{.text = text, .is_normalized = true});
        has_marker_piece_ = true;
      }
    }
  }

  // Text holds no padding, mask or unknown token, unless that also begins or ends it.
  std::unordered_set<std::string> unwritten_tokens() const {
    std::unordered_set<std::string> texts;
    for (const char* role : {"pad", "mask", "unk"})
      if (const Json text = list_.settings.special_token(role);
          text.is_string() && text != list_.settings.special_token("bos") &&
          text != list_.settings.special_token("eos"))
        texts.insert(text);
    return texts;
  }

  // llama.cpp can strip nothing, or as Phi-3 does: after all added tokens but three.
  void check_stripping() {
    const std::unordered_set<std::string> unwritten = unwritten_tokens();
    std::vector<const AddedToken*> wrong_if_plain, wrong_if_phi3;
    for (const auto& [id, token] : added_) {
      if (is_marker_token(token.text) && unwritten.contains(token.text)) continue;
      if (token.is_whole_word) refuse(token.text, "matches only as a word (single_word)");
      if (token.strips_left || token.strips_right) wrong_if_plain.push_back(&token);
      const bool phi3_strips = !is_one_of(token.text, {"<unk>", "<s>", "<|endoftext|>"});
      if (token.strips_left || (token.strips_right != phi3_strips && token.text != "</s>"))
        wrong_if_phi3.push_back(&token);
    }
    list_.strips_like_phi3 = wrong_if_phi3.size() < wrong_if_plain.size() && has_phi3_tokens();
    // Phi-4 strips on both sides, but its templates put no spaces there.
    const bool is_phi4 = model_type_ == "phi3" && list_.kind == TokenizerKind::ByteLevel;
    bool keeps_spaces = false;
    for (const AddedToken* token : list_.strips_like_phi3 ? wrong_if_phi3 : wrong_if_plain) {
      if (is_phi4 && is_marker_token(token->text))
        keeps_spaces = true;
      else if (token->strips_left || token->strips_right)
        refuse(token->text, "strips the spaces beside it (lstrip or rstrip)");
      else
        refuse(token->text, "keeps the spaces after it, while the others strip them (rstrip)");
    }
    if (keeps_spaces)
      list_.diagnostics.report(
          code::kStepNote,
          "llama.cpp keeps the spaces that this tokenizer strips beside added tokens");
  }

  bool has_phi3_tokens() const {
    return std::ranges::all_of(Words{"<unk>", "<s>", "</s>", "<|endoftext|>"}, [&](auto text) {
      return std::ranges::count(list_.tokens, text, &Token::text) > 0 ||
             std::ranges::any_of(added_,
                                 [&](const auto& each) { return each.second.text == text; });
    });
  }

  void put(uint64_t id, const AddedToken& added) {
    Token& token = list_.tokens[id];
    const bool is_pieces = list_.kind != TokenizerKind::ByteLevel;
    const bool is_in_vocabulary = token.text == added.text;
    const bool is_own = token.type == TokenType::Control || token.type == TokenType::Unknown;
    if (added.text.empty() || (is_own && is_in_vocabulary && !added.is_in_config)) return;
    // As a control token, a byte would be missing from the model's answers.
    if (is_pieces && is_byte_token(added.text)) {
      token = {added.text, is_in_vocabulary ? token.score : 0, TokenType::Byte};
      return;
    }
    const bool is_word = !is_marker_token(added.text);
    // Unless it is normalized, such a token matches no space. So only the model itself gives it.
    const bool misses_spaces = is_pieces && contains(added.text, kSpacePiece) &&
                               !(added.is_normalized && rules_.normalizer_escapes) &&
                               !list_.whole_pieces.contains(id);
    if (is_word && misses_spaces && !is_in_vocabulary)
      refuse(added.text, "has a ▁ that does not stand for a space");
    if (is_word && misses_spaces && is_in_vocabulary && !list_.has_scores) return;
    if (is_pieces && is_word && !resumes_as_llama_cpp_does(id, added)) {
      // As a plain token, it does not end the run of text.
      if ((list_.whole_pieces.contains(id) || rules_.prefix == SpacePrefix::AtStart) &&
          !normalizes() && stands_alone(added.text)) {
        token = {added.text, is_in_vocabulary ? token.score : 0};
        return;
      }
      refuse(added.text, "is ordinary text, and llama.cpp would put other spaces beside it");
    }
    const bool is_control = added.is_special || looks_special(added.text);
    token = {added.text, kAddedScore, is_control ? TokenType::Control : TokenType::UserDefined};
    // SentencePiece's own pieces do match spaces.
    if (is_pieces && (misses_spaces ? list_.has_scores && !is_control : is_word || !is_control))
      RE2::GlobalReplace(&token.text, std::string(kSpacePiece), " ");
    if (is_word) words_.emplace(token.text, added.is_normalized);
  }

  bool normalizes() const { return rules_.squeezes_spaces || !rules_.charsmap.empty(); }

  bool resumes_as_llama_cpp_does(uint64_t id, const AddedToken& added) const {
    if (normalizes() || (added.is_normalized && rules_.normalizer_prefixes)) return false;
    return rules_.prefix == SpacePrefix::Never ||
           (rules_.prefix == SpacePrefix::Always && list_.kind == TokenizerKind::Pieces &&
            !list_.whole_pieces.contains(id));
  }

  // Where two tokens overlap in a text, the tokenizer takes the first, and llama.cpp the longer.
  void check_overlaps() {
    std::unordered_map<std::string_view, std::string_view> longest_with_start;
    for (const auto& [word, is_normalized] : words_)
      for (size_t size = 1; size < std::min(word.size(), kLongestOverlap); ++size)
        if (std::string_view& longest = longest_with_start[word.substr(0, size)];
            longest.size() < word.size())
          longest = word;
    for (const auto& [word, is_normalized] : words_)
      for (size_t size = 1; size < std::min(word.size(), kLongestOverlap); ++size)
        if (const auto next = longest_with_start.find(word.substr(word.size() - size));
            next != longest_with_start.end() && next->second != word &&
            next->second.size() >= word.size() &&
            !(repeats_one_byte(word) && repeats_one_byte(next->second)))
          return refuse(word, "ends as another begins, and llama.cpp would prefer that one");
  }

  // The tokenizer finds the tokens that are not normalized first, even inside longer ones.
  void check_order_of_matching() {
    std::unordered_set<std::string_view> early, starts;
    for (const auto& [word, is_normalized] : words_) {
      if (is_normalized) continue;
      early.insert(word);
      for (size_t size = 1; size < std::min(word.size(), kLongestOverlap); ++size)
        starts.insert(word.substr(0, size));
    }
    for (const auto& [word, is_normalized] : words_) {
      if (!is_normalized || early.empty() || word.size() > kLongestOverlap) continue;
      for (size_t from = 0; from < word.size(); ++from)
        for (size_t to = from + 1; to <= word.size(); ++to)
          if (const std::string_view part = word.substr(from, to - from);
              early.contains(part) || (from > 0 && to == word.size() && starts.contains(part)))
            return refuse(word, "overlaps one that is matched before it, as it is not normalized");
    }
  }

  TokenList& list_;
  const TextRules& rules_;
  std::map<uint64_t, AddedToken>& added_;
  std::string_view model_type_;
  bool has_marker_piece_ = false;
  std::optional<std::unordered_set<std::string>> merging_;
  // The added tokens that ordinary text may hold, and whether each is normalized.
  std::map<std::string_view, bool> words_;
  std::map<std::string_view, std::string> faults_;
};

}  // namespace

void put_added_tokens(TokenList& list, std::string_view model_type) {
  AddedTokenPlacer(list, model_type).place();
}

}  // namespace graftfs
