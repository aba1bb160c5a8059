#pragma once

// The mount's side of the preload library, which maps and reads the files behind a view directly.

#include "fs/engine/file_reader.h"
#include "preload/protocol.h"

namespace graftfs {

// The library that belongs to this program, or an empty path.
Path find_preload_library();

// How the kernel serves an open file.
struct OpenMode {
  bool is_direct = false, is_passed_through = false;
  // Before Linux 6.9, a fork during a direct read can leave the reader's buffer unfilled.
  bool is_direct_safe = false;
};

// Never waits, and calls `then` once, from any thread. A run is offered only if its file is
// unchanged since planning; otherwise the answer has none, and the reader stays with the mount.
using FoundRun = std::function<void(const SharedRun& run, const Backing& backing)>;
void find_shared_run(Engine& engine, const std::shared_ptr<FileReader>& reader, OpenMode mode,
                     const RunQuery& query, const FoundRun& then);

void count_sharing(const SharingReport& report, ReadStats& stats);

}  // namespace graftfs
