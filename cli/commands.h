#pragma once

#include "base/log.h"
#include "cli/arguments.h"
#include "fs/keeper/keeper.h"
#include "fs/target/open_target.h"

namespace graftfs {

inline constexpr int kExitSuccess = 0;
inline constexpr int kExitFound = 1;  // diff found differences, or verify a fault.
inline constexpr int kExitFailure = 2;

// Each returns the exit status, or throws.
using Command = int(const Arguments&);
Command run_mount, run_unmount, run_run, run_export, run_plan, run_ls, run_diff, run_verify,
    run_warm, run_status, run_reload, run_restart, run_cache_ls, run_cache_prune, run_steps,
    run_schema, run_schemes;

inline OpenTarget open_target(const Arguments& arguments, Reads reads) {
  return {arguments.targets.front(), open_cache(arguments.cache, arguments.cache_size),
          open_options(arguments, reads)};
}

// Plans the target of `mount` or `run`, which will be shown in `folder`.
inline Plan plan_to_serve(const Arguments& arguments, std::shared_ptr<Cache> cache,
                          const Path& folder = {}, const PlanRequest& request = {}) {
  OpenOptions options = open_options(arguments);
  options.destination = folder;
  options.serving = request;
  return OpenTarget(arguments.targets.front(), std::move(cache), options).take_plan();
}

// Writes to stdout, and throws if that fails.
inline void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    fail_errno("standard output", "write to");
}

// The options that mount the target on `folder`, which is canonical. If the mount is to go into the
// background, `inherited` are the descriptors that the caller left open.
KeeperOptions keeper_options(const Arguments& arguments, const Path& folder,
                             std::optional<std::vector<int>> inherited = {});

// Null unless a keeper has started this process. Otherwise it serves, and gives the exit status.
std::optional<int> serve_as_successor(const std::vector<std::string>& words);

// Sends the log to the journal, and lets go of all that the caller might wait for.
void leave_terminal(const std::vector<int>& inherited);

}  // namespace graftfs
