#pragma once

// Files that are computed from the same weights, as the views of a ladder are, are made in one pass
// over them. So a source that is larger than memory is still read from its disk only once.

#include <functional>

#include "fs/cache/chunk_map.h"

namespace graftfs {

// Puts the index of each file in one group. A group is small enough to be open at once.
std::vector<std::vector<size_t>> groups_sharing_reads(const std::vector<ViewFilePtr>& files);

struct FileChunk {
  size_t file, index;
};

struct ChunkOrder {
  std::vector<FileChunk> chunks;
  std::vector<size_t> starts;  // Where each run of twins starts, and then the end of the last.

  size_t count() const { return starts.size() - 1; }

  // Twins have the same pieces, so only one of them is computed.
  std::span<const FileChunk> twins(size_t run) const {
    return std::span(chunks).subspan(starts[run], starts[run + 1] - starts[run]);
  }
};

// Chunks that read the same bytes come together. Apart from that, the files keep their own order.
ChunkOrder order_for_shared_reads(const std::vector<const ChunkMap*>& files,
                                  const std::function<bool(FileChunk)>& is_wanted);

}  // namespace graftfs
