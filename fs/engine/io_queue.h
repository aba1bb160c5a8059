#pragma once

#include <list>
#include <optional>
#include <string>

#include "base/threads.h"

namespace graftfs {

// Threads that wait for one disk or for the network, so that no other thread has to. A system call
// cannot be cancelled, so a task that is late runs on, and only its caller moves on. Thread-safe.
class IoQueue {
 public:
  using Task = Workers::Task;
  // Called exactly once, unless the queue stops: with no error if the task has returned, and only
  // then may it use what the task wrote. It runs on a thread of the queue, in run() or in
  // expire(), so it must not wait.
  using Then = std::function<void(const std::string& error)>;

  struct Deadline {
    Moment time;
    std::string error;
  };

  // Once a task has run for `timeout`, the queue is stalled until that task returns. All tasks
  // then fail at once, for callers that can do without the disk.
  IoQueue(const char* name, unsigned most_threads,
          std::optional<std::chrono::milliseconds> timeout = std::nullopt);

  void run(Urgency urgency, Task task, Then then, std::optional<Deadline> deadline = std::nullopt);
  // Fails the tasks that are late at `now`. Call it often.
  void expire(Moment now);

  Workers& workers() { return workers_; }

 private:
  struct Ticket {
    Then then;  // Whoever takes it out calls it.
    std::optional<Deadline> deadline;
    std::optional<Moment> started;
    bool stalls = false;
  };
  using Tickets = std::list<Ticket>;

  void perform(Tickets::iterator ticket, const Task& task);

  const std::optional<std::chrono::milliseconds> timeout_;
  std::mutex mutex_;  // Never held while a Task or a Then runs.
  Tickets tickets_;
  size_t stalling_ = 0;
  Workers workers_;
};

}  // namespace graftfs
