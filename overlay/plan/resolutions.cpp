#include "overlay/plan/resolutions.h"

#include "base/file.h"
#include "overlay/recipe/variables.h"

namespace graftfs {
namespace {

RecipeWord word_in(const WordScope& scope, RecipeWord::Kind kind, const std::string& text) {
  return {kind, is_url(text) ? without_secrets(text) : text, scope.config,
          kind == RecipeWord::Kind::Merge ? scope.view : ""};
}

}  // namespace

const Node* WordScope::recall(RecipeWord::Kind kind, const std::string& text) const {
  const auto known = given->find(word_in(*this, kind, text));
  return known == given->end() ? nullptr : &known->second;
}

void WordScope::record(RecipeWord::Kind kind, const std::string& text,
                       const std::function<Node()>& make) const {
  const RecipeWord word = word_in(*this, kind, text);
  if (!found->meanings.contains(word)) found->meanings.emplace(word, make());
  found->by_view[view].words.insert(word);
}

std::string WordScope::resolve(RecipeWord::Kind kind, const std::string& text,
                               const std::function<std::string()>& ask) const {
  const Node* known = recall(kind, text);
  std::string answer = known != nullptr ? known->text() : ask();
  record(kind, text, [&] { return Node::of_text(answer, ""); });
  return answer;
}

}  // namespace graftfs
