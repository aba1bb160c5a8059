// The input is a recipe. Whatever is accepted must go into a manifest as JSON.

#include "overlay/plan/recipe.h"

#include "tests/fuzz/fuzz.h"

using namespace graftfs;

FUZZ_TARGET(recipe) {
  const Node document = Node::parse(input, "recipe.yaml");
  const std::string text = dump_json(document.json());
  require(must_accept([&] { return dump_json(parse_json(text, "manifest")); }) == text);
  Recipe recipe{.document = document};
  Journal journal;
  parse_views(recipe, journal);
  for (const ViewRecipe& view : recipe.views)
    require(view.name == "." || is_plain_relative_path(view.name));
}
