#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "base/file.h"
#include "fs/cache/chunk_map.h"

namespace graftfs {

// A file of the cache with all its chunks. It bears a fixed modification time, which a write
// changes. A writer can restore that, so the entry's `stamp` also has the change time at which the
// bytes were last known to be right, and nobody can set that time. Thread-safe.
class FinishedShard {
 public:
  enum class Trust : uint8_t {
    Vouched,
    // It has another change time, as after a write, a chmod or a copy of the cache. Or a piece has
    // failed its checksum.
    Unchecked,
    Damaged  // Also if it cannot be checked. This is final.
  };

  // Null if the entry has none. A damaged one is dropped. `vouched` is a change time that this
  // process has checked, since a cache that is read-only cannot record one.
  static std::shared_ptr<const FinishedShard> open(const Path& entry,
                                                   std::shared_ptr<const ChunkMap> chunks,
                                                   int64_t vouched);
  // Publishing takes two calls, so that a check in between covers every earlier write.
  static void seal(const File& complete);
  static void publish(const File& sealed, const Path& entry, uint64_t size);

  // It touches no disk.
  FinishedShard(File file, Path entry, std::shared_ptr<const ChunkMap> chunks, int64_t vouched = 0)
      : file_(std::move(file)),
        entry_(std::move(entry)),
        chunks_(std::move(chunks)),
        vouched_(vouched) {}

  const File& file() const { return file_; }
  // Compares the file's size and times.
  Trust look() const;
  // Like look(), but reads all of a file that is unchecked, and drops one that is not right.
  Trust check(unsigned threads) const;
  // Without checksums, a check has to compute the file again.
  bool lacks_checksums() const { return chunks_->file().computed() && !sums(); }
  // These three tell what was seen last, and touch no disk.
  Trust trust() const { return trust_if(is_vouched_); }
  int64_t vouched_time() const { return vouched_; }
  // Whether a reader may have the file itself. Through a second name, a command could write to it.
  bool may_be_shared() const { return trust() == Trust::Vouched && !has_other_names_; }

  // Null unless the piece matches its checksum. Entries of the first release have no checksums, so
  // the stamp alone vouches for them, unless the caller `needs_checksum`.
  Piece load(const ChunkMap::Chunk& chunk, size_t slot, bool needs_checksum) const;
  // Reads without checking any checksum. Returns false if the file is damaged; `out` then means
  // nothing.
  bool read(uint64_t offset, Bytes out) const;
  // Runs `change`, which gives the file a new change time but no new bytes.
  void change_metadata(const std::function<void()>& change) const;
  void drop() const;

 private:
  Trust trust_if(bool is_vouched) const {
    return is_damaged_                     ? Trust::Damaged
           : is_vouched && !has_bad_piece_ ? Trust::Vouched
                                           : Trust::Unchecked;
  }
  const File& sums() const;
  bool matches_sources(ByteRange range) const;
  bool has_right_piece(const ChunkMap::Chunk& chunk, size_t slot) const;
  bool has_right_bytes(unsigned threads) const;
  void vouch_for(int64_t time) const;

  const File file_;
  const Path entry_;
  const std::shared_ptr<const ChunkMap> chunks_;
  mutable std::mutex checking_;  // So that several threads do not each read the whole file.
  mutable std::once_flag sums_opened_;
  mutable File sums_;  // Held open, so that the file can be checked after the entry is deleted.
  mutable std::atomic<int64_t> vouched_;
  mutable std::atomic<bool> is_vouched_ = false, has_bad_piece_ = false, is_damaged_ = false;
  mutable std::atomic<bool> has_other_names_ = false;
};

// Whether `path` leads to the open file.
bool leads_to(const Path& path, const File& file);
// Whether the path that `file` was opened by still names it.
inline bool is_still_linked(const File& file) { return leads_to(file.path(), file); }

}  // namespace graftfs
