#pragma once

#include <memory>
#include <vector>

#include "base/buffer.h"
#include "overlay/container/view_file.h"

namespace graftfs {

using Piece = std::shared_ptr<const Buffer>;

// Numbers the chunks of a computed file, job by job. A chunk has one piece for each extent
// that its job fills; pieces are what the caches hold and check.
class ChunkMap {
 public:
  struct Chunk {
    const FileJob& source;
    uint64_t first_unit, units;
    size_t first_piece;

    size_t piece_count() const { return source.extents.size(); }
  };

  struct Place {
    size_t chunk, slot;  // `slot` counts among the chunk's pieces.
    ByteRange range;     // Where the piece lies in the file.
  };

  explicit ChunkMap(ViewFilePtr file);

  const ViewFile& file() const { return *file_; }
  size_t chunk_count() const { return starts_.back().chunk; }
  size_t piece_count() const { return starts_.back().piece; }

  Chunk chunk(size_t index) const;
  ByteRange piece_range(const Chunk& chunk, size_t slot) const;
  uint64_t chunk_bytes(size_t index) const;
  // The piece that holds a byte of a computed extent.
  Place place_of(uint64_t offset) const;

  // The checksum that an entry's `sums` hold for a piece at `offset`.
  uint64_t checksum(uint64_t offset, ConstBytes bytes) const;
  struct Loaded {
    Piece piece = nullptr;  // Null unless it could be read, and matches its checksum.
    bool is_wrong = false;  // Both could be read, and they differ.
  };
  Loaded load_piece(const File& data, const File& sums, const Chunk& chunk, size_t slot) const;

  // `error` with the file and tensor of the chunk in front.
  std::string describe(size_t index, std::string_view error) const;

 private:
  struct Start {
    size_t chunk, piece;
  };

  ViewFilePtr file_;
  std::vector<Start> starts_;  // One for each job, and then the totals.
};

}  // namespace graftfs
