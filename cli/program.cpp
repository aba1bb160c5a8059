#include "cli/program.h"

#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <cstring>
#include <utility>

#include "base/text.h"
#include "base/threads.h"
#include "cli/placeholders.h"
#include "cli/process.h"
#include "fs/fuse/shared_pages.h"

namespace graftfs {
namespace {

constexpr int kExitCannotRun = 126, kExitNotFound = 127;

// Ours comes last, since a sanitizer or an allocator may insist on being first.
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
    // A negative number stands for the binds.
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

}  // namespace

void catch_forwarded_signals() {
  catch_signals({SIGCHLD});
  // What nohup or a shell has set to be ignored stays so for the program.
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGPIPE}) {
    struct sigaction action {};
    if (::sigaction(signal, nullptr, &action) == 0 && action.sa_handler != SIG_IGN)
      catch_signals({signal});
  }
}

int run_program(const std::vector<std::string>& words, const std::string& folder,
                const ProgramOptions& options) {
  CommandLine line = with_folder(words, folder);
  if (!line.names_folder)
    spdlog::warn("the command has no {}, so it finds the view only by the variable GRAFTFS_FOLDER");
  return wait_forwarding_signals(
      start_program(std::move(line.words), program_environment(folder, options.shares_pages),
                    options.binds),
      options.must_stop);
}

// SIGCHLD is never forwarded.
void wake_program() { ::kill(::getpid(), SIGCHLD); }

}  // namespace graftfs
