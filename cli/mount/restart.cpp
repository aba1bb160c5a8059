#include "base/mount_table.h"
#include "base/text.h"
#include "cli/commands.h"
#include "fs/fuse/control.h"

namespace graftfs {

int run_restart(const Arguments& arguments) {
  const Path folder = resolve_mount_point(arguments.folder);
  const uint64_t request = command_daemon(folder, kRestartCommand).request;
  const auto asked = std::chrono::steady_clock::now();
  const Json status = await_status(folder, [&](const Json& now) {
    if (now["restart"]["finished"] >= request) return true;
    if (std::chrono::steady_clock::now() - asked > longest_restart(now["recovery"]["seconds"]))
      fail("{}: its keeper, process {}, does not answer; it may be stopped", folder.native(),
           now["pid"].dump());
    return false;
  });
  if (const Json& error = status["restart"]["error"]; !error.is_null())
    fail("{}: {} (the old program serves on)", folder.native(), error.get<std::string>());
  if (arguments.json)
    print(dump_json({{"version", status["version"]},
                     {"server_pid", status["server_pid"]},
                     {"restarts", status["restarts"]}}));
  return kExitSuccess;
}

}  // namespace graftfs
