#include "overlay/plan/planner.h"
#include <fmt/format.h>
#include <algorithm>
#include <memory>
#include <utility>
#include "base/text.h"
#include "overlay/dialect/gguf/gguf_model.h"
#include "overlay/dialect/gguf/metadata.h"
#include "overlay/model/layout/family.h"
#include "overlay/model/quant/stored_weights.h"
#include "overlay/plan/flag_advice.h"
#include "overlay/recipe/node.h"
#include "overlay/recipe/selection.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// A view's `architecture`, as facts that overrule the table's.
std::shared_ptr<const Family> compile_overrides(const Node& architecture) {
  Json facts = Json::object();
  for (const auto& [key, value] : architecture.entries()) {
    Json& fact = facts[key.text()];
    if (key.text() == "like") {
      if (!is_known_family(value.text()))
        value.refuse("graftfs does not know the model_type '{}' either; name one such as llama",
                     value.text());
      fact = value.text();
    } else if (key.text() == "renames") {
      for (const auto& [from, to] : value.entries())
        fact[patterns_of(from).front().text()] = template_of(to).text();
    } else if (key.text() == "ties") {
      if (value.items().size() < 2) value.refuse("`ties` lists an embedding and what shares it");
      for (const Node& name : value.items()) fact[0].push_back(name.text());
    } else {
      for (const Pattern& pattern : patterns_of(value)) fact.push_back(pattern.text());
    }
    if (fact.is_null()) facts.erase(key.text());
  }
  return std::make_shared<const Family>(std::move(facts));
}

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

// A view that starts by keeping a few tensors has no use for the other headers.
LoadRequest first_request(const ViewRecipe& recipe) {
  if (recipe.steps.empty() || recipe.steps.front().name.text() != "keep") return {};
  const StepCall& keep = recipe.steps.front();
  return wanting(find_step(keep.name).bind(keep.arguments).at("tensors"));
}

// What `container: gguf` means without a scheme.
StepCall conversion_of(const Checkpoint& model, const Node& where) {
  const bool is_f16 = std::ranges::any_of(
      model.tensors, [](const auto& entry) { return entry.second.dtype() == Dtype::F16; });
  return {Node::of_text("quantize", where.place()),
          Node::of_text(is_f16 ? "gguf-f16" : "gguf-bf16", where.place())};
}

}  // namespace

class Planner::Context final : public StepContext {
 public:
  Context(Planner& planner, const ViewRecipe& of, View& built)
      : recipe(of),
        view(built),
        bases{planner.sources_.options().journal.get(), planner.recipe_.base},
        planner_(planner) {}

  Checkpoint load(const Node& source, const LoadRequest& request) override {
    Checkpoint model = planner_.load(source, request, *this);
    if (model.gguf && !request.may_be_gguf && request.kind != LoadRequest::Kind::FilesOnly)
      source.refuse("{} takes no GGUF; start from safetensors, and end with `quantize: gguf-...`",
                    report.step);
    return model;
  }
  Path resolve_path(const Node& where, std::string_view path) override {
    return graftfs::resolve_path(where, path, bases);
  }
  bool exists(const Path& path) override { return bases.journal->exists(path); }
  std::string read_input(const Node& where, const Path& path) override {
    return planner_.sources_.read_input(where, path);
  }
  void warn(const Node& where, std::string_view message) override {
    add_warning(view, {located(where, message)});
  }
  void advise(const Node& where, std::string_view message) override {
    add_warning(view, {located(where, message), true});
  }

  const ViewRecipe& recipe;
  View& view;
  Bases bases;
  const StepCall* call = nullptr;  // While a step runs.
  // The config files of this view, each merged once. Null while it is under way.
  using MergedFiles = std::map<Path, std::optional<Checkpoint>>;
  std::shared_ptr<MergedFiles> merged_files = std::make_shared<MergedFiles>();

 private:
  std::string located(const Node& where, std::string_view message) const {
    return fmt::format("{}: {}: {}", where.place(), report.step,
                       call != nullptr ? with_step_as_flag(message, *call) : std::string(message));
  }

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
    // A mergekit config in a file may have pins too, and a variable may name one.
    may_pin_ |=
        text == "pins" || has_recipe_ending(text) || (contains(text, "${") && text.ends_with('}'));
  };
  for (const ViewRecipe& view : recipe_.views) view.body.each_scalar(notice);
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
  if (const auto start = std::ranges::find(building_, recipe.name); start != building_.end()) {
    recipe.body.refuse("views refer to each other in a circle: {} -> {}",
                       fmt::join(start, building_.end(), " -> "), recipe.name);
  }
  if (building_.size() == kMaxViewChain)
    recipe.body.refuse("views are built on each other over {} deep", kMaxViewChain);

  building_.push_back(recipe.name);
  View view{.name = recipe.name};
  Context context(*this, recipe, view);
  if (const std::optional<Node>& from = recipe.from) {
    view.checkpoint = load(*from, first_request(recipe), context);
    const auto base = from->is_scalar() && from->text().starts_with(kViewPrefix)
                          ? built_.find(from->text().substr(kViewPrefix.size()))
                          : built_.end();
    view.changes_tensors = base != built_.end() && base->second.changes_tensors;
    const bool is_stored = base == built_.end() && view.steps.empty();
    view.source = is_stored           ? view.checkpoint.stored->folder->label()
                  : from->is_scalar() ? from->text()
                                      : "a merge";
  }
  if (recipe.is_of_folders)
    std::erase_if(view.checkpoint.files,
                  [](const auto& file) { return describes_training(file.first); });
  if (recipe.loader) view.checkpoint.loader = recipe.loader;
  if (recipe.architecture) view.checkpoint.architecture = compile_overrides(*recipe.architecture);
  for (const StepCall& call : recipe.steps) run_step(call, context);
  if (recipe.output.container == &kGguf && !view.checkpoint.gguf) {
    // Its codes would be decoded again, for all of the loss and none of the gain.
    if (recipe.is_gguf_by_name && !recipe.steps.empty() &&
        recipe.steps.back().name.text() == "quantize")
      recipe.steps.back().name.refuse(
          "a GGUF file has schemes of its own, such as gguf-q8_0; choose one of those, or a name "
          "that does not end in .gguf");
    const Node* output = recipe.body.find("output");
    run_step(conversion_of(view.checkpoint, output != nullptr ? *output : recipe.body), context);
  }
  context.report.step = "metadata";
  if (recipe.metadata && view.checkpoint.gguf)
    edit_gguf_keys(*recipe.metadata, *view.checkpoint.gguf, context);
  building_.pop_back();
  return built_.emplace(recipe.name, std::move(view)).first->second;
}

View Planner::take(const ViewRecipe& recipe, const std::vector<const ViewRecipe*>& shown) {
  // An earlier view may have been refused halfway.
  building_.clear();
  merges_under_way_ = 0;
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

Checkpoint Planner::load(const Node& source, const LoadRequest& request, const Context& context) {
  if (source.is_scalar() && source.text().starts_with(kViewPrefix))
    return build(find_view(source, source.text().substr(kViewPrefix.size()))).checkpoint;
  if (is_merge_config(source)) return merge(source, context);
  if (request.kind == LoadRequest::Kind::Model || request.may_be_merge)
    if (const auto path = find_yaml_source(source, context.bases))
      return load_merge_file(source, *path, context);
  const FolderPtr folder = sources_.open(source, context.bases);
  std::vector<std::string> warnings = sources_.take_warnings();
  Checkpoint checkpoint = reader_.read(folder, request, warnings);
  for (std::string& warning : warnings) add_warning(context.view, {std::move(warning)});
  return checkpoint;
}

Checkpoint Planner::load_merge_file(const Node& source, const Path& path, Context context) {
  Journal& journal = *context.bases.journal;
  const Path file = journal.real_path(path);
  const auto [merged, is_new] = context.merged_files->try_emplace(file);
  if (merged->second) return *merged->second;
  if (!is_new) source.refuse("{} merges itself", source.text());
  sources_.add_input(source, file);
  if (!basis_.merge_configs.contains(path)) {
    basis_.watched.add_file(path);
    basis_.merge_configs.emplace(path, read_yaml(path, source.text(), journal));
  }
  const Node config = expander_.expand(basis_.merge_configs.at(path), context.recipe.variables);
  if (!is_merge_config(config))
    source.refuse("{} has no `merge_method`, so it is no mergekit config", source.text());
  context.bases = {&journal, path.parent_path(), recipe_.working_folder};
  return merged->second.emplace(merge(config, context));
}

Checkpoint Planner::merge(const Node& config, Context context) {
  if (++merges_under_way_ > kMaxViewChain)
    config.refuse("merges are built on each other over {} deep", kMaxViewChain);
  context.optional = false;
  context.call = nullptr;
  context.report = {.step = "merge", .place = config.place()};
  Checkpoint merged;
  try {
    merged = merge_models(config, merge_pool_, context);
  } catch (const MalformedValue& error) {
    throw LocatedError(error.what());  // It is not about the step that uses the merge.
  } catch (const LocatedError&) {
    throw;
  } catch (const OutOfDescriptors&) {
    throw;
  } catch (const Error& error) {
    config.refuse("{}", error.what());
  }
  --merges_under_way_;
  context.report.added = merged.tensors.size();
  context.view.steps.push_back(std::move(context.report));
  return merged;
}

void Planner::run_step(const StepCall& call, Context context) {
  View& view = context.view;
  context.optional = call.optional;
  context.call = &call;
  StepReport& report = context.report;
  report = {.step = call.name.text(), .place = call.name.place()};
  const bool is_flag = report.place == "--" + report.step;
  try {
    const TensorSnapshot before(view.checkpoint.tensors.begin(), view.checkpoint.tensors.end());
    const Step& step = find_step(call.name);
    if (view.checkpoint.gguf && step.on_gguf == Step::Gguf::Refused)
      fail("this step does not work on GGUF; use it on safetensors, before `quantize: gguf-...`{}",
           step.name == "config" ? ", or set keys with `output: {metadata: ...}`" : "");
    view.checkpoint = step.apply(std::move(view.checkpoint), step.bind(call.arguments), context);
    count_changes(before, view.checkpoint.tensors, report);
    if (report.added + report.removed + report.changed > 0) {
      (view.checkpoint.gguf ? update_block_count : update_quantization_config)(before,
                                                                               view.checkpoint);
      view.changes_tensors = true;
    }
  } catch (const MalformedValue& error) {
    throw LocatedError(is_flag ? error.what() : find_step(call.name).with_right_form(error.what()));
  } catch (const LocatedError&) {
    throw;
  } catch (const OutOfDescriptors&) {
    throw;
  } catch (const Error& error) {
    if (is_flag) call.name.refuse("{}", with_step_as_flag(error.what(), call));
    call.name.refuse("{}: {}", report.step, error.what());
  }
  view.steps.push_back(std::move(report));
}

}  // namespace graftfs
