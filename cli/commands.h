#pragma once

#include "cli/arguments.h"

namespace graftfs {

// Each returns the exit status, or throws.
Command run_mount, run_unmount, run_run, run_export, run_plan, run_ls, run_diff, run_verify,
    run_warm, run_status, run_reload, run_restart, run_cache_ls, run_cache_prune, run_steps,
    run_schema;

}  // namespace graftfs
