#pragma once

#include <string>
#include <vector>

namespace graftfs {

// From now on, the signals that run_program forwards are queued.
void catch_forwarded_signals();

// Runs the user's command with each {} replaced by `folder`, and returns its exit status.
int run_program(const std::vector<std::string>& words, const std::string& folder,
                bool shares_pages);

}  // namespace graftfs
