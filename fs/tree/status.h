#pragma once

// `.graftfs/status.json` and `.graftfs/metrics`. docs/reference/formats.md has the JSON.

#include "fs/tree/generations.h"

namespace graftfs {

struct ReloadState {
  uint64_t requested = 0, finished = 0, failures = 0;
  std::string error;  // Why the last reload failed.
  LeftOutViews left_out, half_saved;
};

struct KeeperFacts {
  pid_t pid = 0;
  uint64_t restarts = 0;  // How often another server has taken over.
  bool can_resend = false;
  uint64_t restarts_requested = 0, restarts_finished = 0;
  std::string restart_error;  // Why the last restart failed.
  uint64_t changed_under_readers = 0;
};

struct MountFacts {
  Path folder;
  std::string why_no_passthrough;  // Empty if it is on.
  bool shares_pages;
  Path preload_library;  // Empty if there is none.
  ReloadState reloads;
  KeeperFacts keeper;
  std::chrono::seconds recovery;
};

// These two cover one view, or all views if `only` is null. The first waits for the cache's disk,
// and the second reports what was counted last.
void count_cached_bytes(const Tree& tree, const ServedView* only);
Json mount_status(const MountFacts& facts, const Engine& engine, const Generations& generations,
                  const ServedView* only);

// Writes the numbers of a status in Prometheus's text format.
std::string metrics_text(const Json& status);

}  // namespace graftfs
