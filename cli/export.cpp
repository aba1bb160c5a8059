#include "fs/engine/export.h"

#include "base/text.h"
#include "cli/commands.h"
#include "cli/process.h"
#include "cli/target.h"
#include "fs/engine/manifest.h"
#include "fs/engine/staging.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

bool has_gguf_ending(const Path& path) { return lower_case(path.native()).ends_with(kGgufEnding); }

bool names_gguf_file(const Path& target, const Plan& plan, const Arguments& arguments) {
  const auto is_gguf = [](const View& view) { return view.checkpoint.gguf.has_value(); };
  if (!has_gguf_ending(arguments.folder) || std::filesystem::is_directory(target) ||
      std::ranges::none_of(plan.views, is_gguf))
    return false;
  if (all_files(plan).size() > 1 || !plan.views.front().folder.empty() || arguments.write_manifest)
    fail(
        "{}: one file cannot hold a recipe's `views`, further files or a manifest; export to a "
        "folder, or choose with --view",
        target.native());
  return true;
}

}  // namespace

int run_export(const Arguments& arguments) {
  Path folder = std::filesystem::weakly_canonical(std::filesystem::absolute(arguments.folder));
  if (!folder.has_filename()) folder = folder.parent_path();
  check_export_folder(folder, arguments.force, has_gguf_ending(folder));
  const std::shared_ptr<Cache> cache = open_cache(arguments);
  const Plan plan = plan_target(arguments, arguments.targets.front(), cache, Reads::Data, folder);

  ExportOptions options{arguments.symlinks, names_gguf_file(folder, plan, arguments),
                        arguments.force, arguments.umask.has_value()};
  if (arguments.umask) ::umask(*arguments.umask);
  if (arguments.write_manifest)
    options.finish = [&](const Path& staging) {
      add_manifest(plan, staging, cache.get(), arguments.threads);
      if (arguments.umask)
        std::filesystem::permissions(staging / kManifestFile,
                                     std::filesystem::perms(0666 & ~*arguments.umask));
    };
  catch_signals({SIGINT, SIGTERM, SIGHUP});
  options.poll = [&] {
    if (caught_signal() != 0) fail("{}: interrupted, so nothing was written", folder.native());
  };
  Engine engine(cache, arguments.threads, Purpose::Read);
  export_plan(engine, plan, folder, options);

  if (arguments.json) {
    Json files = Json::array();
    for (const View& view : plan.views)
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
