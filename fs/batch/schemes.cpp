#include "fs/batch/schemes.h"

#include <algorithm>

#include "base/text.h"
#include "codec/scheme.h"
#include "fs/batch/rounding_error.h"
#include "overlay/source/remote/download.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

// No view of a recipe can have a name that starts like this.
constexpr std::string_view kTrialPrefix = ".graftfs/";

ViewRecipe chosen_view(const Recipe& recipe, const std::optional<std::string>& name) {
  if (!name && recipe.views.size() != 1)
    fail("the recipe has {}; choose one with --view", count_of(recipe.views.size(), "view"));
  const auto view =
      name ? std::ranges::find(recipe.views, *name, &ViewRecipe::name) : recipe.views.begin();
  if (view == recipe.views.end()) fail("--view: there is no view '{}'", *name);
  return *view;
}

// Removes a last `quantize`, and returns its arguments.
Node take_last_quantize(std::vector<StepCall>& steps) {
  if (steps.empty() || steps.back().name.text() != "quantize") return Node::of_map({}, "");
  const StepCall last = steps.back();
  steps.pop_back();
  return find_step(last.name).bind(last.arguments);
}

// Each scheme keeps the arguments that it takes.
Node arguments_for(const SchemeEntry& scheme, const Node& given) {
  const bool is_gguf = scheme.family == SchemeFamily::Ggml;
  Node arguments = Node::of_map({{"scheme", Node::of_text(std::string(scheme.name), "")}}, "");
  for (const auto& [key, is_taken] : {std::pair{"imatrix", scheme.takes_importances},
                                      {"group_size", scheme.group_size_varies},
                                      {"tensors", !is_gguf},
                                      {"skip", !is_gguf},
                                      {"pre", is_gguf},
                                      {"types", is_gguf}})
    if (const Node* value = given.find(key); value != nullptr && is_taken)
      arguments.add(key, *value);
  return arguments;
}

bool is_for(const SchemeEntry& scheme, std::optional<Loader> loader) {
  if (scheme.is_projector) return false;
  return !loader || scheme.family == (loader == Loader::LlamaCpp ? SchemeFamily::Ggml
                                      : loader == Loader::MlxLm  ? SchemeFamily::Mlx
                                                                 : SchemeFamily::CompressedTensors);
}

// Adds a view of the original, and then one on top of it for each scheme. Returns their names.
std::set<std::string> add_trials(Recipe& recipe, ViewRecipe original) {
  const bool follows_recipe = !original.flag_steps.is_null();
  original.flag_steps = {};  // The trials are built on all of its steps.
  const Node given = take_last_quantize(original.steps);
  ViewRecipe trial{.body = Node::of_map({}, ""),
                   .output = {.shard_size = original.output.shard_size},
                   .loader = std::exchange(original.loader, {}),
                   .may_be_refused = true};
  original.name = fmt::format("{}original", kTrialPrefix);
  original.output = {};
  original.metadata.reset();
  trial.from = Node::of_text(std::string(kViewPrefix) + original.name, "");
  trial.body.add("from", *trial.from);
  recipe.needs_names = true;  // A GGUF's size counts its header.
  std::set<std::string> names{original.name};
  recipe.views.push_back(std::move(original));
  for (const std::string_view name : scheme_names()) {
    const SchemeEntry& scheme = find_scheme(name);
    if (!is_for(scheme, trial.loader)) continue;
    trial.name = fmt::format("{}{}", kTrialPrefix, name);
    trial.steps = {{Node::of_text("quantize", "--quantize"), arguments_for(scheme, given), false,
                    follows_recipe}};
    names.insert(recipe.views.emplace_back(trial).name);
  }
  return names;
}

// The report says which scheme a message is about, and the user has typed neither of these places.
std::string without_place(std::string message, std::string_view view) {
  for (const std::string& place : {fmt::format("view '{}': ", view), std::string("--quantize: ")})
    if (message.starts_with(place)) message.erase(0, place.size());
  return message;
}

SchemeFigures figures_of(const View& view, const ViewRecipe& trial, const View& original) {
  SchemeFigures figures{.scheme = view.name.substr(kTrialPrefix.size()),
                        .has_imatrix = trial.steps[0].arguments.find("imatrix") != nullptr};
  for (const ViewFilePtr& file : view.files)
    if (!file->tensors.empty()) figures.bytes += file->size;
  for (const SharedTensor& each : view.tensors)
    figures.weights += element_count(each->tensor.shape());
  std::set<std::string> said;
  for (const std::string& each : original.warnings())
    said.insert(without_place(each, original.name));
  for (const std::string& each : view.warnings())
    if (std::string warning = without_place(each, view.name); said.insert(warning).second)
      figures.warnings.push_back(std::move(warning));
  return figures;
}

}  // namespace

SchemeSurvey survey_schemes(Target target, const std::shared_ptr<Cache>& cache,
                            const OpenOptions& options) {
  const auto has_flag = [&](std::string_view flag) {
    return std::ranges::count(target.flags, flag, &StepFlag::flag) > 0;
  };
  if (has_flag("--imatrix") && !has_flag("--quantize"))
    target.flags.push_back({"--quantize", "w4a16"});  // Every scheme takes its place.
  PlanOptions wanted = plan_options(cache, options);
  const auto recipe = std::make_shared<Recipe>(read_recipe(target, *wanted.sources.journal));
  wanted.only = add_trials(*recipe, chosen_view(*recipe, std::exchange(wanted.view, {})));
  const Plan plan = plan_recipe(recipe, target.name, wanted);
  const View& original = plan.views.front();
  for (const std::string& warning : original.warnings())
    options.warn(without_place(warning, original.name));
  if (std::ranges::any_of(plan.folders, &Folder::is_remote))
    prepare_hub_files(source_uses(all_files(plan)), true);

  SchemeSurvey survey;
  std::vector<const View*> tried;
  for (const ViewRecipe& trial : recipe->views) {
    if (!trial.may_be_refused) continue;
    if (const auto error = plan.left_out.find(trial.name); error != plan.left_out.end()) {
      survey.refused.emplace_back(trial.name.substr(kTrialPrefix.size()),
                                  without_place(error->second, trial.name));
      continue;
    }
    tried.push_back(&*std::ranges::find(plan.views, trial.name, &View::name));
    survey.schemes.push_back(figures_of(*tried.back(), trial, original));
  }
  Engine engine(cache, options.threads, Purpose::Read);
  const std::vector<double> errors = sampled_errors(tried, original, engine);
  for (size_t i = 0; i < errors.size(); ++i) survey.schemes[i].error = errors[i];
  return survey;
}

}  // namespace graftfs
