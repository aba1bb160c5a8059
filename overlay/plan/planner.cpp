#include "overlay/plan/planner.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "overlay/model/quant/units.h"
#include "overlay/plan/overrides.h"
#include "overlay/steps/selection.h"

namespace graftfs {
namespace {

constexpr std::string_view kViewPrefix = "view:";
constexpr size_t kMaxViewChain = 64;

void add_warning(View& view, Warning warning) {
  if (std::ranges::find(view.warnings, warning) == view.warnings.end())
    view.warnings.push_back(std::move(warning));
}

void count_changes(const TensorSnapshot& before, const Tensors& after, StepReport& report) {
  size_t kept = 0;
  auto old = before.begin();
  for (const auto& [name, tensor] : after) {
    while (old != before.end() && old->first < name) ++old;
    if (old == before.end() || old->first != name) continue;
    ++kept;
    if (old->second != tensor) ++report.changed;
  }
  report.added = after.size() - kept;
  report.removed = before.size() - kept;
}

// Calls `visit` for each key and each scalar value.
void each_scalar(const Node& node, const std::function<void(const std::string&)>& visit) {
  if (node.is_scalar()) visit(node.text());
  if (node.is_list())
    for (const Node& item : node.items()) each_scalar(item, visit);
  if (!node.is_map()) return;
  for (const auto& [key, value] : node.entries())
    for (const Node* part : {&key, &value}) each_scalar(*part, visit);
}

// A view that starts by keeping a few tensors has no use for the other headers.
LoadRequest first_request(const ViewRecipe& recipe) {
  if (recipe.steps.empty() || recipe.steps.front().name.text() != "keep") return {};
  const StepCall& keep = recipe.steps.front();
  return wanting(find_step(keep.name).bind(keep.arguments).at("tensors"));
}

}  // namespace

class Planner::Context final : public StepContext {
 public:
  Context(Planner& planner, View& view) : planner_(planner), view_(view) {}

  Checkpoint load(const Node& source, const LoadRequest& request) override {
    return planner_.load(source, request, view_);
  }
  Path resolve_path(const Node& where, std::string_view path) override {
    return planner_.sources_.resolve_path(where, path);
  }
  std::string read_input(const Node& where, const Path& path) override {
    return planner_.sources_.read_input(where, path);
  }
  void warn(const Node& where, std::string_view message) override {
    add_warning(view_, {located(where, message)});
  }
  void advise(const Node& where, std::string_view message) override {
    add_warning(view_, {located(where, message), true});
  }

 private:
  std::string located(const Node& where, std::string_view message) const {
    return fmt::format("{}: {}: {}", where.place(), report.step, message);
  }

  Planner& planner_;
  View& view_;
};

Planner::Planner(const Recipe& recipe, Sources& sources)
    : recipe_(recipe),
      sources_(sources),
      reader_(sources.options().threads, recipe.views.size() > 1) {
  // A mention that this misses only means that its view is built twice.
  each_scalar(recipe.document, [&](const std::string& text) {
    if (text.starts_with(kViewPrefix)) mentioned_.insert(text.substr(kViewPrefix.size()));
    may_pin_ |= text == "pins";
  });
}

const ViewRecipe& Planner::find_view(const Node& where, std::string_view name) const {
  std::vector<std::string_view> names;
  for (const ViewRecipe& view : recipe_.views) {
    if (view.name == name) return view;
    names.push_back(view.name);
  }
  where.refuse("there is no view '{}'{}", name, suggestion(name, names));
}

const View& Planner::build(const ViewRecipe& recipe) {
  if (const auto done = built_.find(recipe.name); done != built_.end()) return done->second;
  if (const auto start = std::ranges::find(building_, recipe.name); start != building_.end()) {
    recipe.body.refuse("views refer to each other in a circle: {} -> {}",
                       fmt::join(start, building_.end(), " -> "), recipe.name);
  }
  if (building_.size() == kMaxViewChain)
    recipe.body.refuse("views are built on each other over {} deep", kMaxViewChain);

  building_.push_back(recipe.name);
  View view{.name = recipe.name};
  if (recipe.from) {
    view.checkpoint = load(*recipe.from, first_request(recipe), view);
    const bool is_view = recipe.from->is_scalar() && recipe.from->text().starts_with(kViewPrefix);
    view.source = is_view ? recipe.from->text() : view.checkpoint.stored->folder->label();
  }
  if (recipe.loader) view.checkpoint.loader = recipe.loader;
  if (recipe.architecture) view.checkpoint.architecture = compile_overrides(*recipe.architecture);
  for (const StepCall& call : recipe.steps) run_step(call, view);
  building_.pop_back();
  return built_.emplace(recipe.name, std::move(view)).first->second;
}

View Planner::take(const ViewRecipe& recipe, const std::vector<const ViewRecipe*>& shown) {
  const View& built = build(recipe);
  View view = mentioned_.contains(recipe.name)
                  ? built
                  : View(std::move(built_.extract(recipe.name).mapped()));
  for (auto& [name, base] : built_) {
    if (std::ranges::count(shown, name, &ViewRecipe::name) == 0)
      std::ranges::move(std::exchange(base.warnings, {}), std::back_inserter(view.warnings));
  }
  return view;
}

Checkpoint Planner::load(const Node& source, const LoadRequest& request, View& view) {
  if (source.is_scalar() && source.text().starts_with(kViewPrefix))
    return build(find_view(source, source.text().substr(kViewPrefix.size()))).checkpoint;
  const FolderPtr folder = sources_.open(source);
  std::vector<std::string> warnings = sources_.take_warnings();
  Checkpoint checkpoint = reader_.read(folder, request, warnings);
  for (std::string& warning : warnings) add_warning(view, {std::move(warning)});
  return checkpoint;
}

void Planner::run_step(const StepCall& call, View& view) {
  Context context(*this, view);
  context.optional = call.optional;
  StepReport& report = context.report;
  report = {.step = call.name.text(), .place = call.name.place()};
  try {
    const TensorSnapshot before(view.checkpoint.tensors.begin(), view.checkpoint.tensors.end());
    const Step& step = find_step(call.name);
    view.checkpoint = step.apply(std::move(view.checkpoint), step.bind(call.arguments), context);
    count_changes(before, view.checkpoint.tensors, report);
    if (report.added + report.removed + report.changed > 0)
      update_quantization_config(before, view.checkpoint);
  } catch (const LocatedError&) {
    throw;
  } catch (const Error& error) {
    if (report.place == "--" + report.step) call.name.refuse("{}", error.what());
    call.name.refuse("{}: {}", report.step, error.what());
  }
  view.steps.push_back(std::move(report));
}

}  // namespace graftfs
