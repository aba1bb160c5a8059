#include "fs/keeper/server_process.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "base/text.h"
#include "base/threads.h"

namespace graftfs {

ServerProcess::ServerProcess(const std::function<int(File)>& serve) {
  auto [ours, its] = message_sockets();
  pid_ = ::fork();
  if (pid_ < 0) fail_to_start("the server", errno);
  if (pid_ == 0) {
    ours = File();
    // Not by returning, which would tidy up what is the keeper's.
    std::exit(serve(std::move(its)));
  }
  socket_ = std::move(ours);
}

ServerProcess::ServerProcess(const Path& program, std::vector<std::string> words) {
  auto [ours, its] = message_sockets();
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, its.fd(), STDIN_FILENO);
  // In a group of its own, it gets no signal that is meant for the keeper or for `run`'s command.
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = ::posix_spawn(&pid_, program.c_str(), &actions, &attributes,
                                  pointers_to(words).data(), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error == 0) {
    socket_ = std::move(ours);
  } else {
    failure = fmt::format("cannot run it: {}", std::strerror(error));
  }
}

void ServerProcess::ask_to_end() const {
  if (!has_ended()) ::kill(pid_, is_ready ? SIGTERM : SIGKILL);
}

// Its socket closes only as it exits, so the signal changes the status of none that has ended.
void ServerProcess::end() {
  if (has_ended()) return;
  ::kill(pid_, SIGKILL);
  TEMP_FAILURE_RETRY(::waitpid(pid_, &status_, 0));
  socket_ = File();
}

bool ServerProcess::was_killed() const { return failure.empty() && WIFSIGNALED(status_); }

std::string ServerProcess::fate() const {
  if (!failure.empty()) return "failed: " + failure;
  return WIFSIGNALED(status_) ? fmt::format("was ended by signal {}", WTERMSIG(status_))
                              : fmt::format("exited with status {}", WEXITSTATUS(status_));
}

}  // namespace graftfs
