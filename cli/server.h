#pragma once

#include "cli/arguments.h"
#include "fs/keeper/keeper.h"

namespace graftfs {

// For mounting the target on `folder`, which is canonical. If the mount is to go into the
// background, `inherited` are the descriptors that the caller left open.
KeeperOptions keeper_options(const Arguments& arguments, const Path& folder,
                             std::optional<std::vector<int>> inherited = {});

// Null unless a keeper has started this process. Otherwise it serves, and gives the exit status.
std::optional<int> serve_as_successor(const std::vector<std::string>& words);

// Sends the log to the journal, and lets go of all that the caller might wait for.
void leave_terminal(const std::vector<int>& inherited);

}  // namespace graftfs
