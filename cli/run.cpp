#include <spdlog/spdlog.h>

#include <atomic>

#include "cli/commands.h"
#include "cli/process.h"
#include "cli/program.h"
#include "cli/run_folder.h"
#include "cli/server.h"
#include "fs/batch/real_files.h"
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

// A hard link into the cache must lie on the cache's disk.
Path parent_for_links(Cache& cache) {
  if (!cache.is_writable() || (::mkdir(cache.run_folders().c_str(), 0700) != 0 && errno != EEXIST))
    return temporary_folder();
  RunFolder::remove_abandoned(cache.run_folders());
  return cache.run_folders();
}

int run_on_real_files(const Arguments& arguments, const std::string& name) {
  const std::shared_ptr<Cache> cache = open_cache(arguments.cache, arguments.cache_size);
  FilesByPath files = [&] {
    const DefaultSignals interruptible({SIGTERM, SIGINT, SIGHUP, SIGQUIT});
    const Plan plan = plan_to_serve(arguments, cache);
    if (arguments.lazy) prepare_hub_files(source_uses(all_files(plan)), false);
    return files_by_path(plan);
  }();
  // With --linger the readers are other processes, which no namespace of the command's would bind.
  const bool binds = !arguments.linger && ReadOnlyBinds::are_possible(temporary_folder());
  catch_forwarded_signals();
  const RunFolder folder(binds ? temporary_folder() : parent_for_links(*cache), name);
  std::atomic<int> ending = 0;
  std::atomic<bool> must_stop = false;
  const auto poll = [&] {
    if (const int signal = caught_signal(); is_ending_signal(signal)) ending = signal;
    if (ending != 0) fail("interrupted");
  };
  const auto stop = [&] {
    must_stop = true;
    wake_program();
  };
  std::optional<RealFiles> real;
  folder.begin_filling();
  try {
    real.emplace(std::move(files), folder.path(), cache,
                 RealFilesOptions{arguments.threads, binds, arguments.symlinks,
                                  arguments.mount.settle, poll, stop});
    poll();
  } catch (const Error&) {
    if (ending == 0) throw;
    return exit_status_of(ending);
  }
  folder.hand_over();
  std::optional<ReadOnlyBinds> read_only;
  if (binds) read_only.emplace(folder.path(), real->links());
  real->start();
  const int status = run_program(arguments.program, folder.path(),
                                 {false, binds ? &*read_only : nullptr, must_stop});
  return real->finish() ? kExitFailure : status;
}

int run_on_mount(const Arguments& arguments, const std::string& name) {
  // Where this fails, nothing has been planned in vain.
  open_fuse_device(name);
  RunFolder folder(temporary_folder(), name);
  std::atomic<bool> has_ended = false, must_stop = false;
  KeeperOptions options = keeper_options(arguments, folder.path());
  options.on_unmount = [&] {
    has_ended = true;
    wake_program();
  };
  options.on_giving_up = [wake = options.on_unmount] {
    wake();
    ::kill(::getpid(), SIGTERM);
  };
  options.on_wrong_reader = [&] {
    must_stop = true;
    wake_program();
  };
  Keeper keeper(std::move(options));
  catch_forwarded_signals();
  keeper.mount();
  const int status = run_program(arguments.program, folder.path(),
                                 {arguments.mount.passthrough, nullptr, must_stop});
  if (arguments.linger) {
    folder.remove();
    while (!has_ended && !is_ending_signal(next_signal().si_signo)) continue;
  }
  keeper.end();
  return keeper.has_given_up() || keeper.has_changed_under_reader() ? kExitFailure : status;
}

}  // namespace

int run_run(const Arguments& arguments) {
  if (arguments.program.empty())
    fail("run needs a command after `--`, as in: graftfs run MODEL -- ls -l {{}}");
  const char* need = need_for_mount(arguments);
  if (arguments.no_mount && need != nullptr) fail("--no-mount: {} needs a mount", need);
  const std::string name = run_folder_name(arguments);
  try {
    if (!arguments.no_mount) return run_on_mount(arguments, name);
  } catch (const CannotMount& error) {
    if (need != nullptr) fail("{} needs a mount, but {}; {}", need, error.cause, error.advice);
    spdlog::warn("cannot mount ({}), so the view is made of real files", error.cause);
  }
  return run_on_real_files(arguments, name);
}

}  // namespace graftfs
