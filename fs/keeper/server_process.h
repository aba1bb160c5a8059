#pragma once

#include <functional>

#include "fs/handover/message.h"

namespace graftfs {

// A child of the keeper, and what it has said so far. It does not outlive this object.
class ServerProcess {
 public:
  // Forks, so call it before any thread is started. `serve` gets its socket, and gives the exit
  // status.
  explicit ServerProcess(const std::function<int(File)>& serve);
  ServerProcess(const Path& program, std::vector<std::string> words);
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;
  ~ServerProcess() { end(); }

  pid_t pid() const { return pid_; }
  // Not open once it has ended.
  const File& socket() const { return socket_; }
  bool has_ended() const { return !socket_; }
  void ask_to_end();
  // Kills it if need be, and waits for it. One whose exit waits for a stalled disk is left behind,
  // since it runs no more code.
  void end();
  // Call it about once a second, to notice such an exit.
  void end_if_stuck();

  // Call these only once it has ended.
  bool has_left_in_order() const { return status_ == 0; }
  bool was_killed() const;
  // As in "was ended by signal 9".
  std::string fate() const;

  bool has_planned = false, is_ready = false, has_recovered = false, is_leaving = false;
  std::string failure;

 private:
  static constexpr int kNoStatus = -1;

  pid_t pid_ = 0;
  File socket_;
  int status_ = kNoStatus;
  bool was_exiting_ = false;
};

}  // namespace graftfs
