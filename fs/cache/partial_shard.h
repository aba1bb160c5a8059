#pragma once

#include <unordered_map>

#include "fs/cache/chunk_map.h"

namespace graftfs {

// Where things lie in a partial shard's `sums` file: a checksum for each piece, then a checksum
// and a value for each reduction.
struct SumsLayout {
  explicit SumsLayout(const ChunkMap& chunks);

  std::unordered_map<const Reduction*, uint64_t> reductions;
  uint64_t size;
};

// The two files of a shard that is being filled: the sparse `part`, and its `sums`. Nothing is
// synced, so every read is checked. Thread-safe.
class PartialShard {
 public:
  // Null if the entry has none.
  static std::shared_ptr<PartialShard> open(const Path& entry, const ChunkMap& chunks);
  // Opens it for writing, creating it if need be.
  static std::shared_ptr<PartialShard> create(const Path& entry, const ChunkMap& chunks,
                                              uint64_t sums_size);

  PartialShard(const Path& entry, const ChunkMap& chunks, int flags);

  // The chunks that have all their checksums, which does not prove their bytes.
  std::vector<bool> listed_chunks() const;
  // Null unless the piece is there and sound.
  Piece load(const ChunkMap::Chunk& chunk, size_t slot) const;
  void store(const ChunkMap::Chunk& chunk, const std::vector<Piece>& pieces) const;
  void forget(const ChunkMap::Chunk& chunk) const;
  // `place` comes from the SumsLayout.
  void restore_reduction(const Reduction& reduction, uint64_t place) const;
  void store_reduction(const Reduction& reduction, uint64_t place) const;

  // Checks every piece and turns the files into a finished shard. If any chunks are unsound, it
  // returns them instead.
  std::vector<size_t> publish(unsigned threads) const;
  void discard() const;

 private:
  uint64_t checksum(uint64_t offset, ConstBytes bytes) const;

  const ChunkMap& chunks_;
  File part_, sums_;
};

}  // namespace graftfs
