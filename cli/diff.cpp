#include "fs/batch/diff.h"

#include <algorithm>
#include <array>

#include "cli/commands.h"

namespace graftfs {
namespace {

using ViewChoice = std::array<std::optional<std::string>, 2>;

// `--view A..B` names one for each target. A plain name spares a target that has only one view,
// so that a model can be compared with a view of a recipe.
ViewChoice chosen_views(const Arguments& arguments) {
  if (!arguments.view) return {};
  const std::string& name = *arguments.view;
  if (const size_t dots = name.find(".."); dots != std::string::npos)
    return {name.substr(0, dots), name.substr(dots + 2)};
  ViewChoice choice;
  for (size_t side = 0; side < choice.size(); ++side) {
    Journal unrecorded;
    const std::vector<ViewRecipe> views = read_recipe(arguments.targets[side], unrecorded).views;
    if (views.size() != 1 || views.front().name == name) choice[side] = name;
  }
  return choice[0] || choice[1] ? choice : ViewChoice{name, name};
}

}  // namespace

int run_diff(const Arguments& arguments) {
  const std::shared_ptr<Cache> cache = open_cache(arguments.cache, arguments.cache_size);
  const ViewChoice views = chosen_views(arguments);
  const auto open_side = [&](size_t side) {
    OpenOptions options = open_options(arguments, Reads::DataByName);
    options.view = views[side];
    options.lazy = true;  // Tensors that one side lacks, or that both share, are never read.
    return OpenTarget(arguments.targets[side], cache, options);
  };
  const OpenTarget before = open_side(0);
  OpenTarget after = open_side(1);
  std::vector<ViewDiff> diffs = diff_plans(before.plan(), after.plan(), after.engine(),
                                           arguments.values || arguments.sorts_by_change);
  if (arguments.sorts_by_change) std::ranges::for_each(diffs, &ViewDiff::sort_by_change);
  if (arguments.json)
    write_diff_json(diffs, print);
  else
    print(diff_text(diffs, !arguments.all, Terminal::of_stdout()));
  return std::ranges::all_of(diffs, &ViewDiff::same) ? kExitSuccess : kExitFound;
}

}  // namespace graftfs
