#pragma once

#include "fs/cache/chunk_map.h"

namespace graftfs {

// The two files of a shard that is being filled: the sparse `part`, and its `sums`, with a
// checksum for each piece. Nothing is synced, so every read is checked. Thread-safe.
class PartialShard {
 public:
  // Null if the entry has none.
  static std::shared_ptr<PartialShard> open(const Path& entry, const ChunkMap& chunks);
  // Opens it for writing, creating it if need be.
  static std::shared_ptr<PartialShard> create(const Path& entry, const ChunkMap& chunks);

  PartialShard(const Path& entry, const ChunkMap& chunks, int flags);

  // No more disk than this is needed for both files.
  static uint64_t disk_bound(const ChunkMap& chunks);

  // The chunks that have all their checksums, which does not prove their bytes.
  std::vector<bool> listed_chunks() const;
  // Null unless the piece is there and sound.
  Piece load(const ChunkMap::Chunk& chunk, size_t slot) const;
  void store(const ChunkMap::Chunk& chunk, const std::vector<Piece>& pieces) const;
  void forget(const ChunkMap::Chunk& chunk) const;
  // Checks every piece and turns the files into a finished shard. If any chunks are unsound, it
  // returns them instead.
  std::vector<size_t> publish(unsigned threads) const;
  void discard() const;

 private:
  const ChunkMap& chunks_;
  File part_, sums_;
};

}  // namespace graftfs
