#include "overlay/plan/planner.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "overlay/dialect/dialect.h"
#include "overlay/dialect/mixed_forms.h"
#include "overlay/mergekit/merge.h"
#include "overlay/model/lora/own_adapters.h"
#include "overlay/plan/architecture.h"
#include "overlay/plan/flag_advice.h"
#include "overlay/plan/mean.h"
#include "overlay/plan/provenance.h"
#include "overlay/plan/thin_plan.h"
#include "overlay/plan/thin_record.h"
#include "overlay/recipe/node.h"
#include "overlay/recipe/selection.h"
#include "overlay/source/file_names.h"
#include "overlay/steps/followed.h"
#include "overlay/steps/lora.h"
#include "overlay/suggestion.h"
#include "overlay/trained/as_base.h"
#include "overlay/trained/held_lora.h"

namespace graftfs {
namespace {

constexpr size_t kMaxViewChain = 64;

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

// A view that starts by keeping a few tensors has no use for the other headers.
LoadRequest first_request(const ViewRecipe& recipe) {
  if (recipe.steps.empty() || recipe.steps.front().name.text() != "keep") return {};
  const StepCall& keep = recipe.steps.front();
  return wanting(find_step(keep.name).bind(keep.arguments).at("tensors"));
}

// As "--lora", or as "recipe.yaml:4: lora".
std::string place_of(const StepCall& call) {
  const std::string place = call.name.place();
  return place == "--" + call.name.text() ? place : place + ": " + call.name.text();
}

bool has_base(const Node& source) {
  // A mean gives its base to each of its models.
  return source.find("base") != nullptr && !is_merge_config(source) && !is_mean(source);
}

// Returns the source that `base` and `dtype` stand beside.
Node without_base(const Node& source) {
  const Node rest = source.without("base").without("dtype");
  return rest.entries().size() == 1 && rest.find("path") != nullptr ? rest.at("path") : rest;
}

BaseOptions base_options(const Node& source) {
  const Node* dtype = source.find("dtype");
  if (dtype == nullptr) return {};
  return {target_dtype(
      bind_keys(Node::of_map({{"to", *dtype}}, dtype->place()), {dtype_key(kRequired)}))};
}

// A source that is one file has no other files, though the scale of its LoRA may lie beside it.
void add_scale_files(Checkpoint& saved, const Node& where, StepContext& context) {
  if (!saved.stored || !saved.files.empty() || !find_adapter_tensor(saved.tensors)) return;
  const Folder& folder = *saved.stored->folder;
  if (folder.is_remote() || !is_one_file(folder)) return;
  for (const std::string_view name : kLoraScaleFiles) {
    const Path path =
        context.resolve_path(where, (Path(folder.label()).parent_path() / name).native());
    if (context.exists(path))
      saved.files[std::string(name)] = {nullptr, inline_data(context.read_input(where, path))};
  }
}

}  // namespace

class Planner::Context final : public StepContext {
 public:
  Context(Planner& planner, const ViewRecipe& of, View& built)
      : recipe(of),
        view(built),
        bases{planner.sources_.options().journal.get(),
              planner.recipe_.base,
              {&planner.recipe_.meanings, planner.basis_.resolutions.get(), of.name}},
        planner_(planner) {
    threads = planner.sources_.options().threads;
  }

  Checkpoint load(const Node& source, const LoadRequest& request) override {
    Checkpoint model = planner_.load(source, request, *this);
    if (request.kind != LoadRequest::Kind::FilesOnly)
      with_place(fmt::format("{}: {}: {}", source.place(), step.step,
                             source.is_scalar() ? source.text() : "its source"),
                 [&] {
                   model.dialect->admit(step.step);
                   if (combined) combined->meet(model, request);
                 });
    // A donor's or a partner's weights are those that it answers with.
    if (request.kind == LoadRequest::Kind::Model) {
      merge_loaded_adapter(model, *this);
      check_own_adapters(model, *this);
    }
    return model;
  }
  Path resolve_path(const Node& where, std::string_view path) override {
    return graftfs::resolve_path(where, path, bases);
  }
  bool exists(const Path& path) override {
    return bases.words.resolve(RecipeWord::Kind::Exists, path,
                               [&] { return bases.journal->exists(path) ? "yes" : "no"; }) == "yes";
  }
  std::string read_input(const Node& where, const Path& path) override {
    return planner_.sources_.read_input(where, path);
  }
  // Starts the report of a step, in a context that was copied from another.
  void begin(std::string name, std::string place) {
    static_cast<Diagnostics&>(*this) = {};
    step = {std::move(name), std::move(place)};
    combined.reset();
    if (is_one_of(step.step, {"blend", "lora", "mean", "merge"})) combined.emplace();
  }

  // Leaves the step's notes in its report, and gives its warnings to the view.
  void end(const StepCall* call = nullptr) {
    for (Diagnostic& each : all) {
      if (each.is_note()) {
        step.notes.push_back(std::move(each));
        continue;
      }
      if (call != nullptr) suit_to_flag(each.way_out, *call);
      if (each.place.empty()) each.place = step.place;
      if (each.place != "--" + step.step) each.place += ": " + step.step;
      view.diagnostics.add(std::move(each));
    }
  }

  const ViewRecipe& recipe;
  View& view;
  Bases bases;
  StepReport step;
  std::optional<CombinedForms> combined;  // Set if the step computes with what it loads.
  bool gets_base = false;                 // What is loaded now will be shown as a base.
  // Each config file of this view is merged once. Its value is null while the merge runs.
  using MergedFiles = std::map<Path, std::optional<Checkpoint>>;
  std::shared_ptr<MergedFiles> merged_files = std::make_shared<MergedFiles>();

 private:
  Planner& planner_;
};

Planner::Planner(PlanBasis& basis, Sources& sources)
    : basis_(basis),
      recipe_(*basis.recipe),
      sources_(sources),
      reader_(sources.options().threads, recipe_.views.size() > 1) {
  // A mention that this misses only means that its view is built twice.
  const auto notice = [&](const Node& scalar) {
    const std::string& text = scalar.text();
    if (text.starts_with(kViewPrefix)) mentioned_.insert(text.substr(kViewPrefix.size()));
    has_imatrix_ |= text == "imatrix";
    // A mergekit config in a file may have pins too, and a variable may name one.
    may_pin_ |=
        text == "pins" || has_recipe_ending(text) || (contains(text, "${") && text.ends_with('}'));
  };
  for (const ViewRecipe& view : recipe_.views) view.each_scalar(notice);
}

void Planner::check_settings() const {
  for (const std::string& name : recipe_.unused_settings)
    if (!expander_.used().contains(name)) fail("--set {0}: the target has no ${{{0}}}", name);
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
  ViewRecipe own = recipe;
  if (!own.flag_steps.is_null()) std::erase_if(own.steps, std::mem_fn(&StepCall::follows_recipe));
  View view = make_view(own);
  return built_.emplace(recipe.name, std::move(view)).first->second;
}

View Planner::make_view(const ViewRecipe& recipe) {
  if (const auto start = std::ranges::find(building_, recipe.name); start != building_.end()) {
    recipe.body.refuse("views refer to each other in a circle: {} -> {}",
                       fmt::join(start, building_.end(), " -> "), recipe.name);
  }
  if (building_.size() == kMaxViewChain)
    recipe.body.refuse("views are built on each other over {} deep", kMaxViewChain);

  building_.push_back(recipe.name);
  View view{.name = recipe.name, .output = recipe.output};
  Context context(*this, recipe, view);
  if (const std::optional<Node>& from = recipe.from) {
    view.checkpoint = load(*from, first_request(recipe), context);
    name_model(view.checkpoint, recipe_, context.bases.words);
    const auto base = from->is_scalar() && from->text().starts_with(kViewPrefix)
                          ? built_.find(from->text().substr(kViewPrefix.size()))
                          : built_.end();
    view.changes_tensors = base != built_.end() && base->second.changes_tensors;
    if (base != built_.end()) view.blame = base->second.blame;
    if (base == built_.end()) view.checkpoint.ancestry = nullptr;  // A merge is a model of its own.
    const bool is_stored = base == built_.end() && view.steps.empty();
    const Node named = has_base(*from) ? without_base(*from) : *from;
    view.source = is_stored                       ? view.checkpoint.stored->label
                  : named.is_scalar()             ? named.text()
                  : named.find("path") != nullptr ? named.at("path").text()
                  : is_mean(named)                ? "a mean"
                                                  : "a merge";
    view.changes_tensors = view.changes_tensors || has_base(*from);
  }
  if (recipe.is_of_folders)
    std::erase_if(view.checkpoint.files,
                  [](const auto& file) { return describes_training(file.first); });
  if (recipe.loader) view.checkpoint.loader = recipe.loader;
  std::ranges::copy(recipe.allowed, std::back_inserter(view.checkpoint.allowed));
  if (recipe.architecture) view.checkpoint.overrides = compile_overrides(*recipe.architecture);
  IdlePatterns patterns(recipe.architecture);
  patterns.meet(view.checkpoint.tensors);
  for (const StepCall& call : recipe.steps) {
    const size_t depth = building_.size();
    try {
      run_step(call, context);
    } catch (const Error&) {
      building_.resize(depth - 1);
      refuse_if_misordered(recipe, call);
      throw;
    }
    patterns.meet(view.checkpoint.tensors);
  }
  patterns.report(view.diagnostics);
  fit_to_container(context);
  if (view.checkpoint.loader) end_steps(context);
  if (recipe.metadata) {
    context.begin("metadata", recipe.metadata->place());
    view.output.metadata =
        view.checkpoint.dialect->edit_metadata(view.checkpoint, *recipe.metadata, context);
    context.end();
  }
  // A view that is only built on must suit its own loader too.
  const Policy policy{.loader = view.checkpoint.loader, .allowed = view.checkpoint.allowed};
  if (const auto refusal = policy.apply(view.diagnostics)) throw Error(*refusal);
  building_.pop_back();
  return view;
}

// A step has failed. If the view works once it is quantized last, the order is the cause.
void Planner::refuse_if_misordered(const ViewRecipe& recipe, const StepCall& failed) {
  const auto encodes = [](const StepCall& call) {
    return is_one_of(call.name.text(), {"quantize", "repack"});
  };
  const auto first = std::ranges::find_if(recipe.steps, encodes);
  // Elsewhere, `expect` would check another model.
  if (failed.name.text() == "expect") return;
  if (encodes(failed) || first == recipe.steps.end() || &*first > &failed) return;
  ViewRecipe swapped = recipe;
  std::stable_partition(swapped.steps.begin(), swapped.steps.end(), std::not_fn(encodes));
  try {
    make_view(swapped);
  } catch (const Error&) {
    return;
  }
  throw LocatedError(fmt::format(
      "{}: this must come before {}, so {}", place_of(failed), place_of(*first),
      failed.follows_recipe == first->follows_recipe ? "swap the two" : "put it into the recipe"));
}

// Converts a model that the view's container does not hold, if the container has a way to.
void Planner::fit_to_container(const Context& context) {
  const ViewRecipe& recipe = context.recipe;
  const Checkpoint& model = context.view.checkpoint;
  const Container* container = recipe.output.container;
  if (container == nullptr || container->conversion == nullptr ||
      container->holds == model.dialect->container())
    return;
  const std::string scheme(container->conversion(model));
  // The quantized weights would be decoded again, which loses precision and saves no space.
  if (recipe.is_container_implied && !recipe.steps.empty() &&
      recipe.steps.back().name.text() == "quantize")
    recipe.steps.back().name.refuse(
        "a {0} file has schemes of its own, which start with {0}-; choose one, such as {2}, or a "
        "name that does not end in {1}",
        container->name, container->ending, scheme);
  const Node* output = recipe.body.find("output");
  const std::string place = (output != nullptr ? *output : recipe.body).place();
  run_step({Node::of_text("quantize", place), Node::of_text(scheme, place)}, context);
}

void Planner::end_steps(Context context) {
  View& view = context.view;
  const Dialect* dialect = view.checkpoint.dialect;
  const TensorSnapshot before(view.checkpoint.tensors.begin(), view.checkpoint.tensors.end());
  context.begin("dialect", context.recipe.body.place());
  StepReport& report = context.step;
  with_place(report.place, [&] { dialect->after_last_step(view.checkpoint, context); });
  if (view.checkpoint.dialect != dialect) count_changes(before, view.checkpoint.tensors, report);
  context.end();
  if (report.added + report.removed + report.changed == 0) return;
  view.changes_tensors = true;
  view.steps.push_back(std::move(report));
}

View Planner::take(const ViewRecipe& recipe, const std::vector<const ViewRecipe*>& shown) {
  // An earlier view may have been refused halfway.
  building_.clear();
  merges_under_way_ = 0;
  const bool is_built_on = mentioned_.contains(recipe.name) && recipe.flag_steps.is_null();
  View view = is_built_on ? build(recipe) : make_view(recipe);
  view.checkpoint.ancestry = nullptr;
  for (auto& [name, base] : built_) {
    if (std::ranges::count(shown, name, &ViewRecipe::name) == 0)
      view.diagnostics.add(std::exchange(base.diagnostics, {}));
  }
  // Without a loader, the views that are built on this one go on from where its steps left off.
  if (!view.checkpoint.loader) end_steps(Context(*this, recipe, view));
  if (recipe_.checked_for) view.checkpoint.loader = recipe_.checked_for;
  return view;
}

Checkpoint Planner::load(const Node& source, const LoadRequest& request, const Context& context) {
  return has_base(source) ? load_with_base(source, request, context)
                          : load_alone(source, request, context, false);
}

Checkpoint Planner::load_with_base(const Node& source, const LoadRequest& request,
                                   Context context) {
  const Node& base = source.at("base");
  const BaseOptions options = base_options(source);
  if (request.kind == LoadRequest::Kind::Adapter)
    base.refuse("an adapter that is merged into a model takes no `base`");
  if (request.kind == LoadRequest::Kind::FilesOnly) return load(base, request, context);
  const Node inner = without_base(source);
  if (has_base(inner)) inner.refuse("this source has two bases");
  const bool gets_base = std::exchange(context.gets_base, true);
  Checkpoint saved = load_alone(inner, {}, context, true);
  context.gets_base = gets_base;
  Checkpoint model =
      load_base_of(saved, [&](const LoadRequest& wanted) { return load(base, wanted, context); });
  add_scale_files(saved, base, context);
  context.begin("base", base.place());
  const TensorSnapshot before(saved.tensors.begin(), saved.tensors.end());
  model = with_place(base.place(), [&] {
    return show_as_base(std::move(saved), std::move(model), options, context);
  });
  count_changes(before, model.tensors, context.step);
  context.end();
  context.view.steps.push_back(std::move(context.step));
  return model;
}

Checkpoint Planner::load_alone(const Node& source, const LoadRequest& request,
                               const Context& context, bool is_bare) {
  if (source.is_scalar() && source.text().starts_with(kViewPrefix)) {
    const ViewRecipe& other = find_view(source, source.text().substr(kViewPrefix.size()));
    basis_.resolutions->by_view[context.recipe.name].views.insert(other.name);
    return build(other).checkpoint;
  }
  if (is_merge_config(source) || is_mean(source)) return merge(source, context);
  if (request.kind == LoadRequest::Kind::Model || request.may_be_merge)
    if (const auto path = find_merge_file(source, context))
      return load_merge_file(source, *path, context);
  Diagnostics& diagnostics = context.view.diagnostics;
  const bool wants_weights = request.kind != LoadRequest::Kind::FilesOnly;
  const auto [opened, location] = sources_.open(source, context.bases, diagnostics, wants_weights);
  context.bases.words.add_origin(source, location, opened.folder, context.step.step, request.kind);
  Folder& folder = *opened.folder;
  if (wants_weights && !folder.is_remote())
    if (const auto record = find_thin_record(location, *context.bases.journal))
      return load_thin(source, *record, context);
  const bool has_record = holds_thin_record(folder);
  if (has_record && wants_weights && std::ranges::none_of(folder.names(), is_loaded_as_weights))
    source.refuse("{} is a thin folder, which is a source only once it is downloaded", location);
  Checkpoint model = reader_.read({opened.folder, opened.pointer, is_bare}, request, diagnostics);
  // It tells of other weights than those of this view.
  if (has_record) model.files.erase(std::string(kThinRecordFile));
  if (is_bare || !model.stored || !model.stored->save_prefix) return model;
  return show_without_base(std::move(model), context.gets_base, diagnostics);
}

Checkpoint Planner::load_thin(const Node& source, const Path& record, const Context& context) {
  if (const Node* pins = source.find("pins"))
    pins->refuse("a thin folder takes no pins, since it checks its sources itself");
  if (!thin_models_.contains(record)) {
    basis_.watched.add_file(record);
    thin_models_.emplace(
        record, with_place(source.place(), [&] { return load_thin_folder(record, sources_); }));
  }
  const Checkpoint& model = thin_models_.at(record);
  context.view.steps.push_back({"thin folder", source.place(), model.tensors.size()});
  return model;
}

std::optional<Path> Planner::find_merge_file(const Node& source, const Context& context) const {
  const Node* given = source.is_scalar()
                          ? context.bases.words.recall(RecipeWord::Kind::Merge, source.text())
                          : nullptr;
  return given != nullptr ? Path(given->at("file").text())
                          : find_yaml_source(source, context.bases);
}

Checkpoint Planner::load_merge_file(const Node& source, const Path& path, Context context) {
  Journal& journal = *context.bases.journal;
  WordScope words = context.bases.words;
  const Node* given = words.recall(RecipeWord::Kind::Merge, source.text());
  const Path file = given != nullptr ? path : journal.real_path(path);
  if (given == nullptr) sources_.add_input(source, file);
  if (given == nullptr && !basis_.merge_configs.contains(path)) {
    basis_.watched.add_file(path);
    basis_.merge_configs.emplace(path, read_yaml(path, source.text(), journal));
  }
  const Node config =
      given != nullptr ? given->at("config")
                       : expander_.expand(basis_.merge_configs.at(path), context.recipe.variables);
  if (!is_merge_config(config))
    source.refuse("{} has no `merge_method`, so it is no mergekit config", source.text());
  words.record(RecipeWord::Kind::Merge, source.text(), [&] {
    return Node::of_map(
        {{"file", source.with_text(file)}, {"config", without_ignored_keys(config)}}, "");
  });
  const auto [merged, is_new] = context.merged_files->try_emplace(file);
  if (merged->second) return *merged->second;
  if (!is_new) source.refuse("{} merges itself", source.text());
  words.config = file;
  context.bases = {&journal, path.parent_path(), words, recipe_.working_folder};
  return merged->second.emplace(merge(config, context));
}

Checkpoint Planner::merge(const Node& config, Context context) {
  if (++merges_under_way_ > kMaxViewChain)
    config.refuse("merges are built on each other over {} deep", kMaxViewChain);
  context.optional = false;
  context.begin(is_mean(config) ? "mean" : "merge", config.place());
  Checkpoint merged;
  std::vector<StepReport>& reports = context.view.steps;
  const auto earlier = std::ssize(reports);
  try {
    merged = is_mean(config) ? load_mean(config, context.bases, basis_.watched, context)
                             : merge_models(config, merge_pool_, context);
  } catch (const MalformedValue& error) {
    throw LocatedError(error.what());  // The error is not about the step that uses the merge.
  } catch (Error& error) {
    error.locate(config.place());
    throw;
  }
  --merges_under_way_;
  // One report of the base speaks for all the models of a mean.
  if (is_mean(config) && std::ssize(reports) > earlier) {
    const auto is_of_base = [](const StepReport& each) { return each.step == "base"; };
    const auto last = reports.end() - 1;
    reports.erase(std::remove_if(reports.begin() + earlier, last, is_of_base), last);
  }
  context.step.added = merged.tensors.size();
  context.end();
  context.view.steps.push_back(std::move(context.step));
  return merged;
}

void Planner::run_step(const StepCall& call, Context context) {
  View& view = context.view;
  context.optional = call.optional;
  context.begin(call.name.text(), call.name.place());
  StepReport& report = context.step;
  const std::string place = place_of(call);
  const bool is_flag = place == report.place;
  if (call.follows_recipe) {
    context.bases.own = recipe_.working_folder;
    context.bases.words.config = kCommandLine;
  }
  try {
    const TensorSnapshot before(view.checkpoint.tensors.begin(), view.checkpoint.tensors.end());
    const Step& step = find_step(call.name);
    view.checkpoint.dialect->admit(step.name);
    if (context.combined) context.combined->meet(view.checkpoint, {});
    Tensors tensors = std::exchange(view.checkpoint.tensors, {});
    Checkpoint files_before = view.checkpoint;
    view.checkpoint.tensors = std::move(tensors);
    const Node arguments = step.bind(call.arguments);
    view.checkpoint = has_imatrix_
                          ? apply_followed(step, std::move(view.checkpoint), arguments, context)
                          : step.apply(std::move(view.checkpoint), arguments, context);
    count_changes(before, view.checkpoint.tensors, report);
    if (report.added + report.removed + report.changed > 0) {
      view.checkpoint.dialect->after_step(before, view.checkpoint);
      view.changes_tensors = true;
    }
    view.blame.after_step(step.name, place, std::move(files_before), before, view.checkpoint,
                          view.diagnostics);
  } catch (const MalformedValue& error) {
    throw LocatedError(is_flag ? error.what() : find_step(call.name).with_right_form(error.what()));
  } catch (Error& error) {
    if (!error.is_located) suit_to_flag(error.way_out, call);
    error.locate(place);
    throw;
  }
  context.end(&call);
  view.steps.push_back(std::move(report));
}

}  // namespace graftfs
