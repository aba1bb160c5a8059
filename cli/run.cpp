#include <spdlog/spdlog.h>

#include <atomic>

#include "cli/commands.h"
#include "cli/process.h"
#include "cli/program.h"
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

int run_on_real_files(const Arguments& arguments, FilesByPath files, const Path& folder,
                      const std::shared_ptr<Cache>& cache) {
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

}  // namespace

int run_run(const Arguments& arguments) {
  if (arguments.program.empty())
    fail("run needs a command after `--`, as in: graftfs run MODEL -- ls -l {{}}");
  const char* need = need_for_mount(arguments);
  if (arguments.no_mount && need != nullptr) fail("--no-mount: {} needs a mount", need);
  const TemporaryFolder folder;
  DaemonOptions options = daemon_options(arguments, folder.path());
  const std::shared_ptr<Cache> cache = options.cache;
  const auto is_unmounted = std::make_shared<std::atomic<bool>>(false);
  options.on_unmount = [is_unmounted] {
    *is_unmounted = true;
    ::kill(::getpid(), SIGCHLD);  // It wakes this thread, and is never forwarded.
  };
  Plan plan = options.make_plan(nullptr);
  FilesByPath files = files_by_path(plan);
  catch_forwarded_signals();
  folder.create();

  std::optional<Daemon> daemon;
  try {
    if (!arguments.no_mount) daemon.emplace(std::move(plan), std::move(options));
  } catch (const CannotMount& error) {
    if (need != nullptr) fail("{} needs a mount, but {}; {}", need, error.cause, error.advice);
    spdlog::warn("cannot mount ({}), so the view is made of real files", error.cause);
  }
  if (!daemon) return run_on_real_files(arguments, std::move(files), folder.path(), cache);
  files.clear();
  const int status = run_program(arguments.program, folder.path(), arguments.mount.passthrough);
  if (arguments.linger) {
    detach_own_mount(folder.path());
    ::rmdir(folder.path().c_str());
    while (!*is_unmounted && !is_ending_signal(next_signal().si_signo)) continue;
  }
  return status;
}

}  // namespace graftfs
