#include "cli/target.h"

#include <spdlog/spdlog.h>

#include "overlay/source/file_hash.h"
#include "overlay/source/remote/download.h"

namespace graftfs {
namespace {

Path default_cache_folder() {
  for (const auto& [variable, below] : {std::pair{"GRAFTFS_CACHE", "."},
                                        {"XDG_CACHE_HOME", "graftfs"},
                                        {"HOME", ".cache/graftfs"}}) {
    if (const char* value = std::getenv(variable); value != nullptr && *value != '\0')
      return Path(value) / below;
  }
  fail("HOME is not set, so there is no default cache; give --cache or GRAFTFS_CACHE");
}

}  // namespace

std::shared_ptr<Cache> open_cache(const Arguments& arguments) {
  if (arguments.cache_size == 0 && !arguments.targets.empty())
    return std::make_shared<Cache>("", 0);
  const Path given =
      std::filesystem::absolute(arguments.cache ? *arguments.cache : default_cache_folder());
  std::error_code error;
  Path folder = std::filesystem::weakly_canonical(given, error);
  if (error) folder = given.lexically_normal();
  if (!folder.has_filename()) folder = folder.parent_path();
  return std::make_shared<Cache>(folder, arguments.cache_size);
}

PlanOptions plan_options(const Arguments& arguments, const std::shared_ptr<Cache>& cache,
                         Reads reads, const Path& destination) {
  if (!cache->is_off() && !destination.empty() && is_within(cache->root(), destination)) {
    fail("the cache {} lies under the mount point or export folder {}; choose another with --cache",
         cache->root().native(), destination.native());
  }
  const SourceOptions sources{
      .cache = reads == Reads::DataAndPins ? without_remembered_hashes(cache) : cache,
      .threads = arguments.threads,
      .reads_data = reads != Reads::Headers,
      .destination = destination,
      .cache_folder = cache->is_off() ? Path() : cache->root(),
      .confine_links = arguments.mount.admits_others()};
  return {sources, arguments.view, arguments.strict, {}, reads == Reads::DataByName};
}

PlanOptions serving_options(const Arguments& arguments, const std::shared_ptr<Cache>& cache,
                            const Path& folder, const PlanRequest& request) {
  PlanOptions options = plan_options(arguments, cache, Reads::Data, folder);
  options.sources.journal = request.journal;
  options.only = request.views;
  options.allows_no_views = arguments.watch;
  options.leaves_out_folders = !request.views && (arguments.watch || !arguments.strict);
  options.is_recipe_proven = request.is_recipe_proven && !arguments.view;
  options.watched = request.watched;
  return options;
}

Plan plan_target(const Arguments& arguments, const Target& target, const PlanOptions& options,
                 bool is_replay) {
  Plan plan = make_plan(target, options);
  const bool has_remote = std::ranges::any_of(plan.folders, &Folder::is_remote);
  if (is_replay) {
    if (has_remote) resume_hub_files(source_uses(all_files(plan)), arguments.lazy);
    return plan;
  }
  if (!options.only)
    for (const std::string& pattern : plan.basis.watched.patterns_without_folders())
      spdlog::warn("no folder that matches '{}' holds a whole model yet", pattern);
  for (const auto& [view, error] : plan.left_out)
    spdlog::warn("view '{}' is left out: {}", view, error);
  for (const View& view : plan.views)
    for (const Warning& warning : view.warnings) spdlog::warn("{}", warning.text);
  if (options.sources.reads_data && has_remote)
    prepare_hub_files(source_uses(all_files(plan)), arguments.lazy);
  return plan;
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    fail_errno("standard output", "write to");
}

}  // namespace graftfs
