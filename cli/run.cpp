#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <atomic>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "base/json_string.h"
#include "base/text.h"
#include "base/threads.h"
#include "cli/commands.h"
#include "cli/process.h"
#include "cli/read_only_binds.h"
#include "cli/run_folder.h"
#include "fs/batch/real_files.h"
#include "fs/batch/thin.h"
#include "fs/fuse/kernel_mount.h"
#include "fs/fuse/shared_pages.h"
#include "overlay/source/remote/download.h"

namespace graftfs {
namespace {

// An empty object is the placeholder itself.
bool is_filled_json(std::string_view text) try {
  const Json value = parse_json(text, "");
  return value.is_structured() && !value.empty();
} catch (const Error&) {
  return false;
}

// The length of the JSON object or list that starts the text, or 0 if there is none.
size_t length_of_json(std::string_view text) {
  if (!text.starts_with('{') && !text.starts_with('[')) return 0;
  size_t end = 0, depth = 0;
  for (bool is_in_string = false; end < text.size() && (end == 0 || depth > 0); ++end) {
    if (is_in_string && text[end] == '\\')
      ++end;
    else if (text[end] == '"')
      is_in_string = !is_in_string;
    else if (!is_in_string && contains("{[", text.substr(end, 1)))
      ++depth;
    else if (!is_in_string && contains("}]", text.substr(end, 1)))
      --depth;
  }
  return is_filled_json(text.substr(0, end)) ? end : 0;
}

struct CommandLine {
  std::vector<std::string> words;
  bool names_folder = false;
};

// Replaces each {} by the folder, and each {{}} by {}. In JSON it does so only inside strings.
CommandLine with_folder(const std::vector<std::string>& words, const std::string& folder) {
  std::string quoted;
  append_json_string(quoted, folder);
  const std::string escaped = quoted.substr(1, quoted.size() - 2);
  CommandLine line;
  for (const std::string_view word : words) {
    std::string& result = line.words.emplace_back();
    bool is_in_string = false;
    for (size_t at = 0, taken = 0, json_end = 0; at < word.size(); at += taken) {
      const std::string_view rest = word.substr(at);
      // In the middle of other text, [{}] is the folder in brackets.
      if (at >= json_end && (!rest.starts_with("[{}]") || at == 0 || word[at - 1] == '='))
        json_end = at + length_of_json(rest);
      const bool is_json = at < json_end;
      if ((!is_json || is_in_string) && rest.starts_with("{{}}")) {
        taken = 4;
        result += "{}";
      } else if ((!is_json || is_in_string) && rest.starts_with("{}")) {
        taken = 2;
        result += is_json ? escaped : folder;
        line.names_folder = true;
      } else {
        taken = is_in_string && rest[0] == '\\' ? 2 : 1;
        result += rest.substr(0, taken);
        if (is_json && rest[0] == '"') is_in_string = !is_in_string;
      }
    }
  }
  return line;
}

constexpr int kExitCannotRun = 126, kExitNotFound = 127;

// Our library is preloaded last, since a sanitizer or an allocator may insist on being first.
std::vector<std::string> program_environment(const std::string& folder, bool shares_pages) {
  std::vector<std::string> variables{"GRAFTFS_FOLDER=" + folder};
  for (char** variable = environ; *variable != nullptr; ++variable)
    if (!std::string_view(*variable).starts_with("GRAFTFS_FOLDER="))
      variables.emplace_back(*variable);
  if (!shares_pages) return variables;
  const std::string library = find_preload_library();
  if (library.empty() || contains_any(library, {" ", ":"})) {
    spdlog::warn("loads will be slower, since libgraftfs-preload.so {}",
                 library.empty() ? "is not installed" : "has a space or a colon in its path");
    return variables;
  }
  const char* others = std::getenv("LD_PRELOAD");
  std::erase_if(variables, [](const std::string& each) { return each.starts_with("LD_PRELOAD="); });
  variables.push_back(others == nullptr ? "LD_PRELOAD=" + library
                                        : fmt::format("LD_PRELOAD={}:{}", others, library));
  return variables;
}

pid_t start_program(std::vector<std::string> words, std::vector<std::string> variables,
                    const ReadOnlyBinds* binds) {
  const std::vector<char*> argv = pointers_to(words), environment = pointers_to(variables);
  Pipe failure;
  const pid_t child = ::fork();
  if (child < 0) fail_to_start(words[0], errno);
  int error = 0;
  if (child == 0) {
    // The error is negative if it comes from the binds.
    if (binds == nullptr || (error = -binds->enter()) == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGTERM);
      restore_open_file_limit();
      ::execvpe(argv[0], argv.data(), environment.data());
      error = errno;
    }
    std::ignore = ::write(failure.input.fd(), &error, sizeof error);
    ::_exit(error == ENOENT ? kExitNotFound : kExitCannotRun);
  }
  failure.input = File();
  if (::read(failure.output.fd(), &error, sizeof error) <= 0) return child;
  if (error < 0) {
    ::waitpid(child, nullptr, 0);
    fail("cannot make the folder read-only for the command: {}",
         error == -ESTALE ? "one of its files has just been replaced; try again"
                          : std::strerror(-error));
  }
  spdlog::error("{}: cannot run: {}", words[0], std::strerror(error));
  return child;
}

int wait_forwarding_signals(pid_t child, const std::atomic<bool>& must_stop) {
  int status = 0;
  bool is_stopping = false;
  while (::waitpid(child, &status, WNOHANG) == 0) {
    if (must_stop && !std::exchange(is_stopping, true)) {
      spdlog::error("stopping the command, since the model that it has may be wrong");
      ::kill(child, SIGTERM);
    }
    const siginfo_t signal = next_signal();
    // The terminal has sent its Ctrl-C to the program too.
    const bool from_keys = signal.si_code == SI_KERNEL && signal.si_signo != SIGHUP;
    if (signal.si_signo != SIGCHLD && signal.si_signo != SIGPIPE && !from_keys)
      ::kill(child, signal.si_signo);
  }
  return exit_status_of(status);
}

// From now on, the signals that run_program forwards are queued.
void catch_forwarded_signals() {
  catch_signals({SIGCHLD});
  // What nohup or a shell has set to be ignored stays so for the program.
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGPIPE}) {
    struct sigaction action {};
    if (::sigaction(signal, nullptr, &action) == 0 && action.sa_handler != SIG_IGN)
      catch_signals({signal});
  }
}

// Runs the user's command on `folder`, and returns its exit status. Once `must_stop` is set and
// wake_program() is called, the command gets SIGTERM.
int run_program(const std::vector<std::string>& words, const std::string& folder, bool shares_pages,
                const ReadOnlyBinds* binds, const std::atomic<bool>& must_stop) {
  CommandLine line = with_folder(words, folder);
  if (!line.names_folder)
    spdlog::warn("the command has no {}, so it finds the view only by the variable GRAFTFS_FOLDER");
  return wait_forwarding_signals(
      start_program(std::move(line.words), program_environment(folder, shares_pages), binds),
      must_stop);
}

// Wakes the thread that waits for signals, from any other.
// SIGCHLD is never forwarded.
void wake_program() { ::kill(::getpid(), SIGCHLD); }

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

int run_on_files(const Arguments& arguments, const std::string& name, FilesByPath files,
                 const std::shared_ptr<Cache>& cache, bool binds) {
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
  const int status = run_program(arguments.program, folder.path(), false,
                                 binds ? &*read_only : nullptr, must_stop);
  return real->finish() ? kExitFailure : status;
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
  return run_on_files(arguments, name, std::move(files), cache, binds);
}

int run_on_thin_folder(const Arguments& arguments, const std::string& name) {
  const std::shared_ptr<Cache> cache = open_cache(arguments.cache, arguments.cache_size);
  std::vector<ViewFilePtr> downloads;  // They keep their bytes in the cache for the command.
  FilesByPath files = [&] {
    const DefaultSignals interruptible({SIGTERM, SIGINT, SIGHUP, SIGQUIT});
    OpenOptions options = open_options(arguments);
    options.lazy = true;
    options.serving = PlanRequest();
    const OpenTarget target(arguments.targets.front(), cache, options);
    if (std::ranges::any_of(target.plan().folders, &Folder::is_remote))
      downloads = files_behind_thin(target.plan());
    // The command could not find the weights anywhere else.
    if (!cache->is_writable())
      std::erase_if(downloads, [](const ViewFilePtr& file) { return !file->tensors.empty(); });
    prepare_hub_files(source_uses(downloads), false);
    return files_by_path(thin_plan(target, false));
  }();
  if (arguments.cache) ::setenv("GRAFTFS_CACHE", cache_folder(arguments.cache).c_str(), 1);
  // In a mount namespace of its own, the command would see some sources under other identities.
  return run_on_files(arguments, name, std::move(files), open_cache({}, 0), false);
}

int run_on_mount(const Arguments& arguments, const std::string& name) {
  // The device is tried first, so that no planning is wasted on a host without FUSE.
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
  const int status = run_program(arguments.program, folder.path(), arguments.mount.passthrough,
                                 nullptr, must_stop);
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
  if (arguments.thin && need != nullptr) fail("--thin: {} needs a mount", need);
  const std::string name = run_folder_name(arguments);
  if (arguments.thin) return run_on_thin_folder(arguments, name);
  try {
    if (!arguments.no_mount) return run_on_mount(arguments, name);
  } catch (const CannotMount& error) {
    if (need != nullptr) fail("{} needs a mount, but {}; {}", need, error.cause, error.advice);
    spdlog::warn("cannot mount ({}), so the view is made of real files", error.cause);
  }
  return run_on_real_files(arguments, name);
}

}  // namespace graftfs
