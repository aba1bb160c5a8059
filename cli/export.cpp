#include "fs/batch/export.h"

#include "base/text.h"
#include "cli/commands.h"
#include "cli/process.h"
#include "fs/batch/manifest.h"
#include "fs/batch/thin.h"
#include "overlay/format/torch_archive.h"
#include "overlay/source/file_names.h"
#include "overlay/source/remote/download.h"

namespace graftfs {
namespace {

void require_one_file(const Path& target, const Plan& plan, const Arguments& arguments) {
  for (const ViewFilePtr& file : plan.views.front().files)
    if (const size_t parts = parts_of_split(file->path).size(); parts > 1 && plan.views.size() == 1)
      fail(
          "{}: its shard size splits the view into {}; export to a folder, or give a larger "
          "--shard-size",
          target.native(), count_of(parts, "file"));
  if (all_files(plan).size() > 1 || !plan.views.front().folder.empty() || arguments.write_manifest)
    fail(
        "{}: one file cannot hold a recipe's `views`, further files or a manifest; export to a "
        "folder, or choose with --view",
        target.native());
}

// An export would make the damage permanent, in a format that has no checksums.
void require_sound_zips(const Plan& plan, unsigned threads) {
  for (const SourceUse& use : source_uses(all_files(plan)))
    if (const auto damage = find_zip_damage(use, threads))
      fail("{}: {}", use.file->facts().label, *damage);
}

void check_thin_flags(const Arguments& arguments, bool as_one_file) {
  if (as_one_file)
    fail("{}: --thin writes a folder, and that is the name of a file", arguments.folder.native());
  if (arguments.symlinks) fail("--symlinks: a thin folder has no shards to link");
  if (arguments.write_manifest)
    fail("--manifest: a thin folder has no weights to hash; `verify --manifest` writes one for it");
}

// No weights are downloaded, since the Hub lists their hashes.
Plan lasting_thin_plan(const OpenTarget& target, unsigned threads) {
  std::vector<ViewFilePtr> copied = files_behind_thin(target.plan());
  std::erase_if(copied, [](const ViewFilePtr& file) { return !file->tensors.empty(); });
  prepare_hub_files(source_uses(copied), false);
  return thin_plan(target, true, threads);
}

}  // namespace

int run_export(const Arguments& arguments) {
  const Path given = std::filesystem::absolute(arguments.folder);
  const bool as_one_file =
      container_of_file(given.native()) != nullptr && !std::filesystem::is_directory(given);
  // A link to a folder is followed, but one to a file is itself what gets replaced.
  Path folder = as_one_file
                    ? std::filesystem::weakly_canonical(given.parent_path()) / given.filename()
                    : std::filesystem::weakly_canonical(given);
  if (!folder.has_filename()) folder = folder.parent_path();
  if (arguments.thin) check_thin_flags(arguments, as_one_file);
  mend_killed_export(folder);
  check_export_place(folder, arguments.force, as_one_file);
  OpenOptions wanted = open_options(arguments);
  wanted.destination = folder;
  wanted.lazy = arguments.thin;
  if (as_one_file) wanted.single_file = arguments.folder;
  wanted.finds_all_inputs = is_occupied(folder);
  OpenTarget target(arguments.targets.front(), open_cache(arguments.cache, arguments.cache_size),
                    wanted);
  const Plan thin = arguments.thin ? lasting_thin_plan(target, arguments.threads) : Plan();
  const Plan& plan = arguments.thin ? thin : target.plan();
  if (as_one_file) require_one_file(folder, plan, arguments);
  check_export_place(folder, arguments.force, as_one_file, plan);
  require_sound_zips(plan, arguments.threads);

  ExportOptions options{arguments.symlinks, as_one_file, arguments.force,
                        arguments.umask.has_value()};
  if (arguments.umask) ::umask(*arguments.umask);
  if (arguments.write_manifest)
    options.finish = [&](const Path& staging) {
      add_manifest(plan, staging, &target.cache(), arguments.threads);
      if (arguments.umask)
        std::filesystem::permissions(staging / kManifestFile,
                                     std::filesystem::perms(0666 & ~*arguments.umask));
    };
  catch_signals({SIGINT, SIGTERM, SIGHUP});
  options.poll = [&] {
    if (caught_signal() != 0) fail("{}: interrupted, so nothing was written", folder.native());
  };
  const Plan written = without_repeats(plan);
  export_plan(target.engine(), written, folder, options);

  if (arguments.json) {
    Json files = Json::array();
    for (const View& view : written.views)
      for (const ViewFilePtr& file : view.files)
        files.push_back(
            {{"path", options.as_one_file ? folder.filename().native() : view.path_of(*file)},
             {"size", file->size}});
    print(dump_json({{"folder", (options.as_one_file ? folder.parent_path() : folder).native()},
                     {"files", files}}));
  }
  return kExitSuccess;
}

}  // namespace graftfs
