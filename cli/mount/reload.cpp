#include "base/mount_table.h"
#include "base/text.h"
#include "cli/commands.h"
#include "fs/fuse/control.h"

namespace graftfs {
namespace {

// Long enough for a view that was in use a moment ago to settle, with the default setting.
constexpr auto kSwapTimeout = std::chrono::seconds(4);

Json await_reload_state(const Path& folder, const std::function<bool(const Json&)>& is_reached) {
  return await_status(folder,
                      [&](const Json& status) { return is_reached(status["reload"]); })["reload"];
}

}  // namespace

int run_reload(const Arguments& arguments) {
  const Path folder = resolve_mount_point(arguments.folder);
  const uint64_t request = command_daemon(folder, kReloadCommand).request;
  const Json planned =
      await_reload_state(folder, [&](const Json& state) { return state["finished"] >= request; });
  if (!planned["error"].is_null())
    fail("{} (the old views are still being served)", planned["error"].get<std::string>());
  const auto deadline = std::chrono::steady_clock::now() + kSwapTimeout;
  const Json pending = await_reload_state(folder, [&](const Json& state) {
    return state["pending"].empty() || std::chrono::steady_clock::now() > deadline;
  })["pending"];
  if (arguments.json) {
    print(dump_json({{"pending", pending}}));
    return kExitSuccess;
  }
  for (const Json& view : pending) {
    print(printable((folder / view.get<std::string>()).native()) +
          " is in use, and changes once it is idle.\n");
  }
  return kExitSuccess;
}

}  // namespace graftfs
