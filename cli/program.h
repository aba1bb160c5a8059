#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "cli/read_only_binds.h"

namespace graftfs {

// From now on, the signals that run_program forwards are queued.
void catch_forwarded_signals();

struct ProgramOptions {
  bool shares_pages = false;
  const ReadOnlyBinds* binds = nullptr;
  // Once this is set and wake_program() is called, the command gets SIGTERM.
  const std::atomic<bool>& must_stop;
};

// Runs the user's command on `folder`, and returns its exit status.
int run_program(const std::vector<std::string>& words, const std::string& folder,
                const ProgramOptions& options);
// Wakes the thread that waits for signals, from any other.
void wake_program();

}  // namespace graftfs
