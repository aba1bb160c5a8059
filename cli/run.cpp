#include <spdlog/spdlog.h>

#include <atomic>

#include "cli/commands.h"
#include "cli/process.h"
#include "cli/program.h"
#include "cli/server.h"
#include "cli/target.h"
#include "cli/temporary_folder.h"
#include "fs/engine/real_files.h"
#include "fs/fuse/kernel_mount.h"
#include "overlay/source/remote/download.h"

namespace graftfs {
namespace {

bool is_ending_signal(int signal) {
  return signal == SIGTERM || signal == SIGINT || signal == SIGHUP || signal == SIGQUIT;
}

// The option that only a mount can honour, if one was given.
const char* need_for_mount(const Arguments& arguments) {
  if (arguments.watch) return "--watch";
  return arguments.mount.admits_others() ? "access for other users" : nullptr;
}

int run_on_real_files(const Arguments& arguments, const TemporaryFolder& temporary) {
  const Path& folder = temporary.path();
  const std::shared_ptr<Cache> cache = open_cache(arguments);
  const Plan plan = [&] {
    const DefaultSignals interruptible({SIGTERM, SIGINT, SIGHUP, SIGQUIT});
    return plan_target(arguments, arguments.targets.front(), cache, Reads::Data, folder);
  }();
  FilesByPath files = files_by_path(plan);
  catch_forwarded_signals();
  temporary.create();
  std::atomic<int> ending = 0;
  const auto poll = [&] {
    if (const int signal = caught_signal(); is_ending_signal(signal)) ending = signal;
    if (ending != 0) fail("interrupted");
  };
  std::optional<RealFiles> real;
  try {
    if (arguments.lazy) {
      std::vector<ViewFilePtr> all;
      for (const auto& [path, file] : files) all.push_back(file);
      const DefaultSignals interruptible({SIGTERM, SIGINT, SIGHUP, SIGQUIT});
      poll();
      prepare_hub_files(source_uses(all), false);
    }
    real.emplace(std::move(files), folder, cache, arguments.threads, poll);
    poll();
  } catch (const Error&) {
    if (ending == 0) throw;
    return exit_status_of(ending);
  }
  return run_program(arguments.program, folder, false);
}

int run_on_mount(const Arguments& arguments, const TemporaryFolder& folder) {
  // Where this fails, nothing has been planned in vain.
  open_fuse_device(folder.path());
  std::atomic<bool> has_ended = false;
  KeeperOptions options = keeper_options(arguments, folder.path());
  options.on_unmount = [&] {
    has_ended = true;
    ::kill(::getpid(), SIGCHLD);  // It wakes this thread, and is never forwarded.
  };
  options.on_giving_up = [wake = options.on_unmount] {
    wake();
    ::kill(::getpid(), SIGTERM);
  };
  Keeper keeper(std::move(options));
  catch_forwarded_signals();
  folder.create();
  keeper.mount();
  const int status = run_program(arguments.program, folder.path(), arguments.mount.passthrough);
  if (arguments.linger) {
    detach_own_mount(folder.path());
    ::rmdir(folder.path().c_str());
    while (!has_ended && !is_ending_signal(next_signal().si_signo)) continue;
  }
  return keeper.has_given_up() ? kExitFailure : status;
}

}  // namespace

int run_run(const Arguments& arguments) {
  if (arguments.program.empty())
    fail("run needs a command after `--`, as in: graftfs run MODEL -- ls -l {{}}");
  const char* need = need_for_mount(arguments);
  if (arguments.no_mount && need != nullptr) fail("--no-mount: {} needs a mount", need);
  const TemporaryFolder folder;
  try {
    if (!arguments.no_mount) return run_on_mount(arguments, folder);
  } catch (const CannotMount& error) {
    if (need != nullptr) fail("{} needs a mount, but {}; {}", need, error.cause, error.advice);
    spdlog::warn("cannot mount ({}), so the view is made of real files", error.cause);
    ::rmdir(folder.path().c_str());
  }
  return run_on_real_files(arguments, folder);
}

}  // namespace graftfs
