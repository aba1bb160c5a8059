// The commands that report on a target or on the steps.

#include <algorithm>
#include <array>

#include "cli/commands.h"
#include "fs/batch/diff.h"
#include "fs/batch/manifest.h"
#include "fs/batch/schemes.h"
#include "fs/batch/verify.h"
#include "overlay/report/help.h"
#include "overlay/report/listing.h"
#include "overlay/report/plan_report.h"
#include "overlay/report/recipe_schema.h"
#include "overlay/source/pins.h"

namespace graftfs {
namespace {

using ViewChoice = std::array<std::optional<std::string>, 2>;

// `--view A..B` names a view for each target. A single name skips a target that has only one view,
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

Verdict verify_target(const Arguments& arguments) try {
  const OpenTarget target = open_target(arguments, Reads::DataAndPins);
  const Plan& plan = target.plan();
  if (arguments.manifest) check_manifest_path(plan, *arguments.manifest);
  Verdict verdict =
      verify_plan(plan, target.cache(), arguments.threads, arguments.manifest.has_value());
  if (arguments.manifest && verdict.faults.empty())
    write_manifest(plan, verdict.hashes, *arguments.manifest, nullptr, arguments.threads);
  return verdict;
} catch (const PinMismatch& mismatch) {
  Verdict verdict;
  for (const auto& [label, cause] : mismatch.files)
    verdict.faults.push_back({Fault::Kind::Pin, label, {}, cause});
  return verdict;
}

}  // namespace

int run_ls(const Arguments& arguments) {
  const Plan plan = open_target(arguments, Reads::Headers).take_plan();
  const std::vector<Listing> listings = list_views(plan, arguments.pattern);
  if (arguments.json)
    write_listing_json(listings, print);
  else
    print(listing_text(listings, !arguments.all, Terminal::of_stdout()));
  return kExitSuccess;
}

int run_plan(const Arguments& arguments) {
  const Plan plan = open_target(arguments, Reads::Headers).take_plan();
  if (arguments.json)
    write_plan_json(plan, print);
  else
    print(plan_text(plan, Terminal::of_stdout()));
  return kExitSuccess;
}

int run_schemes(const Arguments& arguments) {
  OpenOptions options = open_options(arguments, Reads::DataByName);
  SchemeSurvey survey = survey_schemes(arguments.targets.front(),
                                       open_cache(arguments.cache, arguments.cache_size), options);
  if (arguments.fit) survey.keep_fitting(*arguments.fit);
  if (arguments.json)
    write_survey_json(survey, print);
  else
    print(survey_text(survey, Terminal::of_stdout()));
  return survey.schemes.empty() ? kExitFound : kExitSuccess;
}

int run_steps(const Arguments& arguments) {
  const Terminal terminal = Terminal::of_stdout();
  print(arguments.step ? help_on(*arguments.step, terminal) : steps_help(terminal));
  return kExitSuccess;
}

int run_schema(const Arguments& /*arguments*/) {
  print(dump_json(recipe_schema()));
  return kExitSuccess;
}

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

int run_verify(const Arguments& arguments) {
  const Verdict verdict = verify_target(arguments);
  if (arguments.json)
    write_verdict_json(verdict, print);
  else
    print(verdict_text(verdict, Terminal::of_stdout()));
  return verdict.faults.empty() ? kExitSuccess : kExitFound;
}

}  // namespace graftfs
