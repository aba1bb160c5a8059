#include "fs/keeper/server_process.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "base/text.h"
#include "base/threads.h"
#include "fs/fuse/processes.h"

namespace graftfs {

ServerProcess::ServerProcess(const std::function<int(File)>& serve) {
  auto [ours, its] = socket_pair(SOCK_SEQPACKET, "the server");
  pid_ = ::fork();
  if (pid_ < 0) fail_to_start("the server", errno);
  if (pid_ == 0) {
    ours = File();
    // Returning would run the destructors of the keeper's objects.
    std::exit(serve(std::move(its)));
  }
  socket_ = std::move(ours);
}

// This forks, since posix_spawn would keep the keeper waiting for the program's disk.
ServerProcess::ServerProcess(const Path& program, std::vector<std::string> words) {
  auto [ours, its] = socket_pair(SOCK_SEQPACKET, "the server");
  const std::vector<char*> argv = pointers_to(words);
  pid_ = ::fork();
  if (pid_ == 0) {
    // In a group of its own, it gets no signal that is meant for the keeper or for `run`'s command.
    ::setpgid(0, 0);
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::dup2(its.fd(), STDIN_FILENO);
    ::execv(program.c_str(), argv.data());
    send_message(its, {Message::Kind::CannotRun, static_cast<uint64_t>(errno)});
    ::_exit(1);
  }
  if (pid_ < 0) {
    failure = std::strerror(errno);
  } else {
    socket_ = std::move(ours);
  }
}

void ServerProcess::ask_to_end() {
  is_leaving = true;
  if (has_ended()) return;
  ::kill(pid_, is_ready ? SIGTERM : SIGKILL);
  ::kill(pid_, SIGCONT);  // A stopped server could not see the other signal.
}

// A server's socket closes only as it exits, so this signal cannot change the exit status of one
// that has closed it.
void ServerProcess::end() {
  if (has_ended()) return;
  ::kill(pid_, SIGKILL);
  const Moment deadline = Moment::clock::now() + std::chrono::seconds(1);
  while (::waitpid(pid_, &status_, WNOHANG) == 0 && Moment::clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  socket_ = File();
}

void ServerProcess::end_if_stuck() {
  if (std::exchange(was_exiting_, !has_ended() && is_exiting(pid_))) end();
}

bool ServerProcess::was_killed() const { return failure.empty() && WIFSIGNALED(status_); }

std::string ServerProcess::fate() const {
  if (!failure.empty()) return "failed: " + failure;
  if (status_ == kNoStatus) return "has ended, but still waits for a disk";
  return WIFSIGNALED(status_) ? fmt::format("was ended by signal {}", WTERMSIG(status_))
                              : fmt::format("exited with status {}", WEXITSTATUS(status_));
}

}  // namespace graftfs
