#pragma once

#include "cli/arguments.h"
#include "fs/fuse/daemon.h"

namespace graftfs {

// A target that has passed every check and is ready to be mounted.
struct Prepared {
  Plan plan;
  DaemonOptions options;
};

// `folder` is canonical.
Prepared prepare_to_serve(const Arguments& arguments, const Path& folder);

}  // namespace graftfs
