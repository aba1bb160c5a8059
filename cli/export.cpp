#include "fs/engine/export.h"

#include "cli/commands.h"
#include "cli/process.h"
#include "cli/target.h"
#include "fs/engine/manifest.h"

namespace graftfs {

int run_export(const Arguments& arguments) {
  Path folder = std::filesystem::weakly_canonical(std::filesystem::absolute(arguments.folder));
  if (!folder.has_filename()) folder = folder.parent_path();
  check_export_folder(folder);
  const std::shared_ptr<Cache> cache = open_cache(arguments);
  const Plan plan = plan_target(arguments, arguments.targets.front(), cache, Reads::Data, folder);

  ExportOptions options{arguments.symlinks};
  if (arguments.write_manifest)
    options.finish = [&](const Path& staging) {
      add_manifest(plan, staging, cache.get(), arguments.threads);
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
        files.push_back({{"path", view.path_of(*file)}, {"size", file->size}});
    print(dump_json({{"folder", folder.native()}, {"files", files}}));
  }
  return kExitSuccess;
}

}  // namespace graftfs
