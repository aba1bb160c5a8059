#include "cli/program.h"

#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <cstring>

#include "base/text.h"
#include "base/threads.h"
#include "cli/process.h"
#include "fs/fuse/shared_pages.h"

namespace graftfs {
namespace {

constexpr int kExitCannotRun = 126, kExitNotFound = 127;

std::vector<std::string> with_folder(std::vector<std::string> words, const std::string& folder) {
  for (std::string& word : words)
    for (size_t at = 0; (at = word.find("{}", at)) != std::string::npos; at += folder.size())
      word.replace(at, 2, folder);
  return words;
}

// Ours comes last, since a sanitizer or an allocator may insist on being first.
std::vector<std::string> program_environment(bool shares_pages) {
  std::vector<std::string> variables;
  for (char** variable = environ; *variable != nullptr; ++variable)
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

pid_t start_program(std::vector<std::string> words, std::vector<std::string> variables) {
  const std::vector<char*> argv = pointers_to(words), environment = pointers_to(variables);
  Pipe failure;
  const pid_t child = ::fork();
  if (child < 0) fail_to_start(words[0], errno);
  int error = 0;
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGTERM);
    restore_open_file_limit();
    ::execvpe(argv[0], argv.data(), environment.data());
    error = errno;
    std::ignore = ::write(failure.input.fd(), &error, sizeof error);
    ::_exit(error == ENOENT ? kExitNotFound : kExitCannotRun);
  }
  failure.input = File();
  if (::read(failure.output.fd(), &error, sizeof error) > 0)
    spdlog::error("{}: cannot run: {}", words[0], std::strerror(error));
  return child;
}

int wait_forwarding_signals(pid_t child) {
  int status = 0;
  while (::waitpid(child, &status, WNOHANG) == 0) {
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
                bool shares_pages) {
  return wait_forwarding_signals(
      start_program(with_folder(words, folder), program_environment(shares_pages)));
}

}  // namespace graftfs
