#include "fs/target/open_target.h"

#include "base/text.h"
#include "overlay/source/file_hash.h"
#include "overlay/source/remote/download.h"

namespace graftfs {
namespace {

// Empty if the environment names none.
Path default_cache_folder() {
  for (const auto& [variable, below] : {std::pair{"GRAFTFS_CACHE", "."},
                                        {"XDG_CACHE_HOME", "graftfs"},
                                        {"HOME", ".cache/graftfs"}}) {
    if (const std::string value = first_variable({variable}); !value.empty())
      return Path(value) / below;
  }
  return {};
}

void report_warnings(const Plan& plan, const OpenOptions& options) {
  if (!options.serving || !options.serving->views)
    for (const std::string& pattern : plan.basis.watched.patterns_without_folders())
      options.warn(fmt::format("no folder that matches '{}' holds a whole model yet", pattern));
  for (const auto& [view, error] : plan.left_out)
    options.warn(fmt::format("view '{}' is left out: {}", view, error));
  for (const View& view : plan.views) std::ranges::for_each(view.warnings(), options.warn);
}

}  // namespace

PlanOptions plan_options(const std::shared_ptr<Cache>& cache, const OpenOptions& options) {
  const Path& destination = options.destination;
  if (!cache->is_off() && !destination.empty() && is_within(cache->root(), destination)) {
    fail("the cache {} lies under the mount point or export folder {}; choose another with --cache",
         cache->root().native(), destination.native());
  }
  PlanOptions wanted{
      .sources = {.cache = options.reads == Reads::DataAndPins ? without_remembered_hashes(cache)
                                                               : cache,
                  .threads = options.threads,
                  .reads_data = options.reads != Reads::Headers,
                  .destination = destination,
                  .cache_folder = cache->is_off() ? Path() : cache->root(),
                  .confine_links = options.confine_links,
                  .offline = options.offline},
      .view = options.view,
      .strict = options.strict,
      .keeps_tensors = options.reads == Reads::DataByName,
      .single_file = options.single_file,
      .finds_all_inputs = options.finds_all_inputs};
  if (const std::optional<PlanRequest>& request = options.serving) {
    wanted.sources.journal = request->journal;
    wanted.only = request->views;
    wanted.allows_no_views = options.watch;
    wanted.leaves_out_folders = !request->views && (options.watch || !options.strict);
    wanted.is_recipe_proven = request->is_recipe_proven && !options.view;
    wanted.watched = request->watched;
  }
  return wanted;
}

bool has_default_cache_folder() { return !default_cache_folder().empty(); }

Path cache_folder(const std::optional<Path>& given) {
  if (!given && !has_default_cache_folder())
    fail("HOME is not set, so there is no default cache; give --cache or GRAFTFS_CACHE");
  const Path absolute = std::filesystem::absolute(given ? *given : default_cache_folder());
  std::error_code error;
  Path folder = std::filesystem::weakly_canonical(absolute, error);
  if (error) folder = absolute.lexically_normal();
  return folder.has_filename() ? folder : folder.parent_path();
}

std::shared_ptr<Cache> open_cache(const std::optional<Path>& folder,
                                  std::optional<uint64_t> limit) {
  return std::make_shared<Cache>(limit == 0 ? Path() : cache_folder(folder), limit);
}

OpenTarget::OpenTarget(const Target& target, std::shared_ptr<Cache> cache,
                       const OpenOptions& options)
    : cache_(std::move(cache)),
      threads_(options.threads),
      plan_(make_plan(target, plan_options(cache_, options))) {
  if (options.needs_one_view && plan_.views.size() != 1)
    fail("the recipe has {}; choose one with --view", count_of(plan_.views.size(), "view"));
  // A replay has readers waiting, and the predecessor has given the warnings.
  const bool is_replay = options.serving && options.serving->is_replay;
  if (!is_replay) report_warnings(plan_, options);
  if (options.reads != Reads::Headers && std::ranges::any_of(plan_.folders, &Folder::is_remote))
    (is_replay ? resume_hub_files : prepare_hub_files)(source_uses(all_files(plan_)), options.lazy);
}

Engine& OpenTarget::engine(Purpose purpose) {
  return engine_ ? *engine_ : engine_.emplace(cache_, threads_, purpose);
}

void OpenTarget::end_engine() {
  // The last reductions may still be on their way into the cache.
  if (engine_) engine_->stop(std::chrono::seconds(20));
  engine_.reset();
}

}  // namespace graftfs
