#include "overlay/plan/plan.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "base/parallel.h"
#include "base/text.h"
#include "overlay/container/container.h"
#include "overlay/dialect/dialect.h"
#include "overlay/plan/card.h"
#include "overlay/plan/flag_advice.h"
#include "overlay/plan/mean.h"
#include "overlay/plan/planner.h"
#include "overlay/plan/published_files.h"
#include "overlay/plan/shared_folders.h"
#include "overlay/plan/thin_plan.h"
#include "overlay/source/file_names.h"
#include "overlay/source/local/local_folder.h"

namespace graftfs {
namespace {

// A view keeps its source's files, though some of them describe the weights before the steps.
void note_stale_files(View& view) {
  std::set<std::string> stale;
  for (const auto& [name, file] : view.checkpoint.files)
    if (describes_training(name) && !stands_for_weights(name)) stale.insert(top_entry(name));
  if (stale.empty() || !view.changes_tensors) return;
  view.diagnostics
      .report(
          code::kStaleFiles,
          "these files describe the source and not this view, and `files: {{drop: ...}}` leaves "
          "them out: {}",
          fmt::join(stale, ", "))
      .mended_by(further_step("files", "{drop: ...}"));
}

// Adds what the checks find, and returns why the view is refused, if it is.
std::optional<Error> check_view(View& view, const PlanOptions& options) {
  const Checkpoint& model = view.checkpoint;
  for (const auto& [name, tensor] : model.tensors) tensor.dtype();  // An absent tensor throws.
  Diagnostics found;
  model.dialect->check(model, found, options.sources.threads);
  view.blame.settle(found);
  for (Diagnostic& each : found.all)
    if (view.name != "." && each.place.empty() && !each.is_note())
      each.at(fmt::format("view '{}'", view.name));
  view.diagnostics.add(found);
  note_stale_files(view);
  return Policy{options.strict, model.loader, model.allowed}.apply(view.diagnostics);
}

void finish_view(View& view, const PlanOptions& options, TensorPool& pool) {
  const std::optional<Error> refusal = check_view(view, options);
  if (options.keeps_tensors)
    for (const auto& [name, tensor] : view.checkpoint.tensors)
      view.tensors.push_back(pool.share(name, tensor));
  if (!options.keeps_tensors) view.checkpoint.decoded.clear();
  view.output.threads = options.sources.threads;
  // A layout error concerns every loader, so it is thrown before the refusal.
  ViewFiles layout = lay_out(view.checkpoint, view.output, pool);
  if (refusal) throw Error(*refusal);
  view.files = std::move(layout.files);
  view.hidden = std::move(layout.hidden);
}

// A folder's files are opened some time after it was found to be whole, so it may have changed.
void require_same_folders(const ViewRecipe& view, const Watched& watched) {
  for (const auto& [name, value] : view.variables)
    if (view.is_of_folders && value.is_scalar() && watched.has_folder_changed(value.text()))
      fail("the folder '{}' changed while it was being read", value.text());
}

// Returns an error for each view. It is empty unless the view is to be left out.
std::vector<std::string> make_views(Plan& plan, Planner& planner,
                                    const std::vector<const ViewRecipe*>& shown,
                                    const PlanOptions& options) {
  std::vector<std::string> errors(shown.size());
  std::set<std::string> folders_with_cards;
  for (const ViewRecipe* view : shown)
    if (view->output.card) folders_with_cards.insert(view->folder());
  const auto attempt = [&](size_t index, const std::function<void()>& work) {
    try {
      if (errors[index].empty()) work();
    } catch (const OutOfDescriptors&) {
      throw;
    } catch (const std::runtime_error& error) {
      // Under --watch, a mean waits for folders that suit it, and holds no other view back.
      const std::optional<Node>& from = shown[index]->from;
      const bool waits =
          options.allows_no_views &&
          (dynamic_cast<const TooFewFolders*>(&error) != nullptr ||
           (from && is_mean_of_folders(*from) && (options.is_recipe_proven || shown.size() > 1)));
      const bool is_spared = options.leaves_out_folders && (shown[index]->is_of_folders || waits);
      if (!is_spared && !shown[index]->may_be_refused) throw;
      errors[index] = describe(error);
    }
  };
  // A view takes far more memory before it has its files than after. So only two are under way: one
  // is finished, with the pool, while the next is built, with the planner.
  TensorPool pool(shown.size() > 1);
  plan.views.resize(shown.size());
  for (size_t next = 0; next <= shown.size(); ++next) {
    const bool overlaps = next > 0 && next < shown.size() && !planner.may_pin();
    parallel_for(2, overlaps ? options.sources.threads : 1, [&](size_t task) {
      if (task == 0 && next > 0)
        attempt(next - 1, [&] {
          View& view = plan.views[next - 1];
          const std::string folder = shown[next - 1]->folder();
          if (!options.view) view.folder = folder;
          if (folders_with_cards.contains(folder))
            keep_publishable_files(view.checkpoint, view.diagnostics);
          finish_view(view, options, pool);
          require_same_folders(*shown[next - 1], plan.basis.recipe->watched);
        });
      if (task == 1 && next < shown.size())
        attempt(next, [&] { plan.views[next] = planner.take(*shown[next], shown); });
    });
  }
  return errors;
}

void leave_out_refused(Plan& plan, const std::vector<const ViewRecipe*>& shown,
                       const std::vector<std::string>& errors, bool is_recipe_proven) {
  std::vector<View> views = std::exchange(plan.views, {});
  for (size_t index = 0; index < shown.size(); ++index) {
    if (errors[index].empty())
      plan.views.push_back(std::move(views[index]));
    else
      plan.left_out[shown[index]->name] = errors[index];
  }
  const auto swept = std::ranges::find(shown, true, &ViewRecipe::is_of_folders);
  const auto is_swept_and_kept = [&](const ViewRecipe* view) {
    return view->is_of_folders && !plan.left_out.contains(view->name);
  };
  if (swept != shown.end() && std::ranges::none_of(shown, is_swept_and_kept) && !is_recipe_proven)
    throw LocatedError(plan.left_out.at((*swept)->name));
}

// A view that is refused halfway has not reached its later inputs, so every word of its recipe that
// names an existing path counts as an input.
void add_inputs_of_other_views(const Recipe& recipe, Planner& planner, Sources& sources,
                               std::string_view shown) {
  sources.read_only_headers();
  for (const ViewRecipe& view : recipe.views) {
    try {
      if (view.name != shown) planner.take(view, {});
    } catch (const InputInDestination&) {
      throw;
    } catch (const Error&) {
      view.body.each_scalar([&](const Node& word) {
        if (const auto path = existing_path(word, recipe.base))
          if (const Path real = std::filesystem::canonical(*path); !is_within(recipe.base, real))
            sources.add_input(word, real);
      });
    }
  }
}

void fill_plan(Plan& plan, const std::string& name, const PlanOptions& options) {
  const Recipe& recipe = *plan.basis.recipe;
  plan.basis.watched = recipe.watched;
  if (recipe.views.empty() && !options.allows_no_views) {
    const std::string glob = recipe.watched.patterns_without_folders().front();
    const auto unfinished = recipe.watched.unfinished_saves(glob);
    fail("{}: no folder that matches '{}' holds a whole model; `mount --watch` waits for one{}",
         name, glob, unfinished.empty() ? "" : "; " + unfinished.rbegin()->second);
  }
  Sources sources(options.sources);
  Planner planner(plan.basis, sources);
  std::vector<const ViewRecipe*> shown;
  if (options.view) {
    shown.push_back(&planner.find_view(Node::of_text(*options.view, "--view"), *options.view));
  } else {
    for (const ViewRecipe& view : recipe.views)
      if (!options.only || options.only->contains(view.name)) shown.push_back(&view);
  }
  leave_out_refused(plan, shown, make_views(plan, planner, shown, options),
                    options.is_recipe_proven);
  // A view that was not built may be the one that uses a name.
  if (!options.view && !options.only && plan.left_out.empty() &&
      recipe.watched.patterns_without_folders().empty())
    planner.check_settings();
  add_cards(plan, options.strict);
  join_folders(plan.views);
  plan.folders = sources.folders();
  if (options.view && options.finds_all_inputs)
    add_inputs_of_other_views(recipe, planner, sources, *options.view);
  plan.inputs = sources.inputs();
  if (recipe.file) plan.inputs.push_back(plan.basis.journal->real_path(*recipe.file));
}

void choose_container_by_name(Recipe& recipe, const PlanOptions& options) {
  const Container* named = container_of_file(*options.single_file);
  recipe.needs_names = true;
  for (ViewRecipe& view : recipe.views) {
    if (view.name != options.view.value_or(".")) continue;
    if (view.output.container != nullptr && view.output.container != named)
      fail("{}: that is the name of a {} file, but the recipe asks for {}; choose another name",
           *options.single_file, named->name, view.output.container->name);
    view.is_container_implied = view.output.container == nullptr;
    view.output.container = named;
    view.output.folder.reset();
    view.output.card = false;
  }
}

}  // namespace

std::vector<std::string> View::messages(bool of_notes) const {
  std::vector<std::string> texts;
  for (const Diagnostic& each : diagnostics.all)
    if (each.is_note() == of_notes) texts.push_back(each.message());
  return texts;
}

std::string View::path_of(const ViewFile& file) const {
  return folder.empty() ? file.path : folder + "/" + file.path;
}

Plan make_plan(const Target& target, const PlanOptions& options) {
  const auto start = std::chrono::steady_clock::now();
  const std::shared_ptr<Journal>& journal = options.sources.journal;
  const auto recipe = std::make_shared<Recipe>(read_recipe(target, *journal, options.watched));
  if (options.single_file) choose_container_by_name(*recipe, options);
  Plan plan = recipe->thin && !options.single_file
                  ? plan_thin_folder(*recipe->thin, target, options)
                  : plan_recipe(recipe, target.name, options);
  plan.basis.planning_time = std::chrono::steady_clock::now() - start;
  return plan;
}

Plan plan_recipe(std::shared_ptr<const Recipe> recipe, const std::string& name,
                 const PlanOptions& options) {
  const bool is_of_flags = recipe->is_of_flags;
  // With a recipe, only the advice on a flag itself is told as a flag.
  const auto advice = [is_of_flags](const WayOut& way) {
    return is_of_flags || way.kind == WayOut::Kind::InPlaceOfFlag ? advice_for_flags(way) : "";
  };
  Plan plan{.basis = {std::move(recipe), options.sources.journal}};
  try {
    fill_plan(plan, name, options);
  } catch (Error& error) {
    error.reword(error.what() + advice(error.way_out));
    throw;
  }
  for (View& view : plan.views)
    for (Diagnostic& each : view.diagnostics.all) each.text += advice(each.way_out);
  return plan;
}

std::vector<SourceUse> source_uses(const std::vector<ViewFilePtr>& files) {
  std::map<const SourceFile*, Ranges> ranges_by_file;
  std::map<const SourceFile*, std::map<uint64_t, uint64_t>> zips_by_file;
  for (const ViewFilePtr& file : files) {
    const Needs needs = file->needs();
    for (const SourceSpan& span : needs.spans)
      if (span.length > 0) ranges_by_file[span.file].push_back({span.offset, span.length});
    for (const SourceSpan& zip : needs.zips) zips_by_file[zip.file][zip.offset] = zip.length;
  }
  std::vector<SourceUse> uses;
  uses.reserve(ranges_by_file.size());
  for (auto& [file, ranges] : ranges_by_file) {
    SourceUse& use = uses.emplace_back(SourceUse{file, merged(std::move(ranges))});
    for (const auto& [offset, length] : zips_by_file[file]) use.zips.push_back({offset, length});
  }
  std::ranges::sort(
      uses, {}, [](const SourceUse& use) -> auto& { return use.file->facts().label; });
  return uses;
}

mode_t mode_of_record(const std::vector<ViewFilePtr>& files, const PlanBasis& basis) {
  mode_t mode = 0444;
  for (const ViewFilePtr& file : files) mode &= file->mode;
  const auto narrow = [&](const Path& path) {
    struct stat status {};
    if (::stat(path.c_str(), &status) != 0) return;
    mode &= status.st_mode;
    if ((status.st_mode & S_IROTH) == 0 && status.st_gid != ::getegid()) mode &= S_IRUSR;
  };
  if (basis.recipe->file) narrow(*basis.recipe->file);
  for (const auto& [path, config] : basis.merge_configs) narrow(path);
  return mode | S_IRUSR;
}

FilesByPath files_by_path(const Plan& plan) {
  FilesByPath files;
  for (const View& view : plan.views)
    for (const ViewFilePtr& file : view.files) files.emplace(view.path_of(*file), file);
  return files;
}

std::vector<ViewFilePtr> all_files(const Plan& plan) {
  std::vector<ViewFilePtr> files;
  const Plan once = without_repeats(plan);
  for (const View& view : once.views)
    files.insert(files.end(), view.files.begin(), view.files.end());
  return files;
}

Plan without_repeats(const Plan& plan) {
  Plan once{.basis = plan.basis, .folders = plan.folders, .inputs = plan.inputs};
  std::set<std::string> paths;
  for (const View& view : plan.views) {
    View& part = once.views.emplace_back(View{.name = view.name, .folder = view.folder});
    for (const ViewFilePtr& file : view.files)
      if (paths.insert(view.path_of(*file)).second) part.files.push_back(file);
  }
  return once;
}

}  // namespace graftfs
