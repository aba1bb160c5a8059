#pragma once

#include <csignal>
#include <initializer_list>
#include <vector>

#include "base/file.h"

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

// While it lives, those of the signals that are caught end the process again.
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

}  // namespace graftfs
