// `tokenizers` joins the pair that is first among the merges. llama.cpp joins any pair that spells
// a token, by that token's score. A token forms in a text just as it does alone, so the two agree
// if its score follows the merge that completes it, and no token that it can find stops one join
// short.

#include <re2/re2.h>

#include <algorithm>

#include "base/text.h"
#include "overlay/dialect/gguf/token_list.h"

namespace graftfs {
namespace {

// Cutting takes quadratic time, and SentencePiece makes no longer pieces.
constexpr size_t kLongestPiece = 2048;

class MergeRanks {
 public:
  explicit MergeRanks(const std::vector<std::string>& merges) : ranks_(merges.size()) {
    for (size_t rank = 0; rank < merges.size(); ++rank) ranks_[merges[rank]] = rank;
  }

  // Joins `parts`, which are adjacent in one text, and returns the rank of the last merge.
  std::optional<size_t> join(std::vector<std::string_view>& parts) {
    std::vector<size_t> ranks;
    for (size_t i = 0; i + 1 < parts.size(); ++i) ranks.push_back(rank_at(parts, i));
    std::optional<size_t> last;
    while (!ranks.empty()) {
      const auto best = std::ranges::min_element(ranks);
      if (*best == SIZE_MAX) break;
      last = *best;
      const std::ptrdiff_t at = best - ranks.begin();
      parts[at] = {parts[at].data(), parts[at].size() + parts[at + 1].size()};
      parts.erase(parts.begin() + at + 1);
      ranks.erase(best);
      if (at > 0) ranks[at - 1] = rank_at(parts, at - 1);
      if (at < std::ssize(ranks)) ranks[at] = rank_at(parts, at);
    }
    return last;
  }

 private:
  size_t rank_at(const std::vector<std::string_view>& parts, size_t at) {
    const auto found = ranks_.find(key_.assign(parts[at]).append(" ").append(parts[at + 1]));
    return found != ranks_.end() ? found->second : SIZE_MAX;
  }

  std::unordered_map<std::string_view, size_t> ranks_;
  std::string key_;
};

}  // namespace

bool merges_keep_lines_apart(const TokenList& list) {
  std::vector<std::string> merges;
  std::ranges::copy_if(list.merges, std::back_inserter(merges),
                       [](const std::string& merge) { return contains(merge, "\n"); });
  MergeRanks ranks(merges);
  return std::ranges::all_of(list.tokens, [&](const Token& token) {
    if (!contains(token.text, "\n")) return true;
    if (token.text.size() > kLongestPiece ||
        token.text.find_first_not_of('\n') != std::string::npos)
      return false;
    std::vector<std::string_view> parts = utf8_characters(token.text);
    ranks.join(parts);
    return parts.size() == 1;
  });
}

void score_by_merges(TokenList& list) {
  const auto ids = list.ids_by_text();
  for (Token& token : list.tokens) token.score = -static_cast<float>(list.merges.size());
  // Merges in a row that give the same token share the score of the first.
  std::vector<float> scores;
  std::string previous;
  for (std::string joined : list.merges) {
    std::erase(joined, ' ');
    const bool repeats = !scores.empty() && joined == previous;
    scores.push_back(repeats ? scores.back() : -static_cast<float>(scores.size()));
    if (const auto id = ids.find(joined); id != ids.end())
      list.tokens[id->second].score = std::max(list.tokens[id->second].score, scores.back());
    previous = std::move(joined);
  }

  MergeRanks ranks(list.merges);
  const bool ignores_merges = list.structure.at("model").value("ignore_merges", false);
  const Token* unreached = nullptr;
  for (size_t id = 0; id < list.tokens.size(); ++id) {
    Token& token = list.tokens[id];
    if (token.text.size() > kLongestPiece || list.whole_pieces.contains(id)) continue;
    std::vector<std::string_view> parts = utf8_characters(token.text);
    const std::optional<size_t> last = ranks.join(parts);
    if (last && parts.size() == 1) token.score = scores[*last];
    if (parts.size() < 2 || is_marker_token(token.text) || list.settings.added.contains(id))
      continue;
    // With ignore_merges, a text that is just this token gives it, and llama.cpp would not.
    if (ignores_merges) unreached = &token;
    // With a plain space in it, the token reads the same, but llama.cpp never finds it in a text.
    if (parts.size() == 2 && RE2::GlobalReplace(&token.text, std::string(kSpacePiece), " ") == 0)
      unreached = &token;
  }
  if (unreached != nullptr)
    list.differs(fmt::format("the merges of tokenizer.json do not lead to its token '{:.100}'",
                             unreached->text));
}

}  // namespace graftfs
