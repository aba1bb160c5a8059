#pragma once

#include <optional>

#include "base/threads.h"
#include "fs/cache/finished_shard.h"

namespace graftfs {

// A file on disk with bytes of a view's file, which a reader gets directly: by passthrough, shared
// pages, a bind or a link. Nothing checks such a reader's reads, so the file itself is watched.
struct Backing {
  const SourceFile* source = nullptr;  // Or else `shard`.
  std::shared_ptr<const FinishedShard> shard = nullptr;
  std::optional<Path> link = {};  // The path by which the reader finds the source, if it uses one.

  bool operator==(const Backing&) const = default;

  // Null if there is none.
  const File* file() const;
  // Says what has happened to the file, if the reader may now get other bytes. This and
  // is_replaced() wait for the disk.
  std::optional<std::string> find_change() const;
  // Whether another file has taken the place that `link` names.
  bool is_replaced() const;
};

// The message for `change`, where a reader had the view's file `path` directly.
std::string changed_under_reader(std::string_view path, std::string_view change);

// Tells when a file that has changed is no longer being written. To stop its reader sooner might
// stop the writer too, and leave half a file.
class Settling {
 public:
  // Call it again and again. It waits for the disk.
  bool is_over(const Backing& changed, std::chrono::milliseconds settle);

 private:
  std::optional<int64_t> stamp_;
  Moment since_;
};

}  // namespace graftfs
