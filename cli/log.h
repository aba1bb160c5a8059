#pragma once

#include "cli/arguments.h"

namespace graftfs {

// Sends the log to stderr, and to --log-file as well.
void start_log(const Arguments& arguments);
// For a daemon that is about to lose its stderr: the journal takes its place.
void log_to_journal();

}  // namespace graftfs
