#pragma once

// The state of the whole process: its limits, its signals and its log.

#include <csignal>
#include <initializer_list>
#include <vector>

#include "base/file.h"
#include "cli/arguments.h"

namespace graftfs {

// Raises the limit on open files, since every source is held open, and tunes the allocator.
void prepare_process();
// For a child that is about to run another program. Safe after fork.
void restore_open_file_limit();

// From now on these signals are queued for next_signal, whichever thread they reach.
void catch_signals(std::initializer_list<int> signals);
siginfo_t next_signal();
// The last signal that was caught, or 0.
int caught_signal();

// While this lives, the given signals end the process again, even if they were being caught.
class DefaultSignals {
 public:
  explicit DefaultSignals(std::initializer_list<int> signals);
  DefaultSignals(const DefaultSignals&) = delete;
  DefaultSignals& operator=(const DefaultSignals&) = delete;
  ~DefaultSignals();

 private:
  std::vector<int> caught_;
};

// As a shell reports it: 128 + N for a process that signal N ended.
int exit_status_of(int wait_status);

// Sends the log to stderr, and to --log-file as well.
void start_log(const Arguments& arguments);
// For a daemon that is about to lose its stderr: the journal takes its place.
void log_to_journal();

}  // namespace graftfs
