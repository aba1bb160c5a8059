#pragma once

#include <memory>
#include <mutex>

#include "overlay/source/cache_store.h"
#include "overlay/source/remote/block_log.h"

namespace graftfs {

// The folder for downloads that the cache has no room for.
Path overflow_folder();

// The downloaded parts of one Hub file: a sparse file in the cache, with a log of its blocks.
// What the cache cannot take goes to a nameless temporary file that ends with the process.
//
// Nothing is synced or locked between processes. Instead a block is believed only after its
// checksum has matched, and again whenever the file has changed. Thread-safe.
class RangeStore {
 public:
  // `entry` is null when the cache is off.
  RangeStore(std::shared_ptr<CacheEntry> entry, const Digest& identity, uint64_t file_size);

  // Counts blocks that turn out to be damaged only once a read or drop_damaged has met them.
  Ranges missing(const Ranges& ranges);
  void drop_damaged(const Ranges& ranges);
  // Fills the start of `out` and says how much of it: 0 if the byte at `offset` is not here.
  size_t read(uint64_t offset, Bytes out);

  void page_in(ByteRange range);

  // Whether `ranges` will go to the cache.
  bool make_room(const Ranges& ranges);
  void write(uint64_t offset, ConstBytes bytes);
  // Every process that shares these very bytes gets the same number, and no other process does.
  uint64_t download_id();
  // Call it if the download has proved wrong. It tells the processes that share it, and removes its
  // files.
  void discard();
  bool is_discarded();

  // The cache's file, if that holds every byte.
  const File* whole_file();

 private:
  void open_existing();
  void catch_up();
  std::optional<StoredBlock> block_at(uint64_t offset);
  const File& file_of(const StoredBlock& block) const;
  bool load(const StoredBlock& block, Bytes out);
  void append(const std::string& entry) const;
  bool reserve(uint64_t more);
  bool write_to_cache(const StoredBlock& block, ConstBytes bytes);
  void write_to_overflow(StoredBlock block, ConstBytes bytes);

  const std::shared_ptr<CacheEntry> entry_;
  const uint64_t file_size_;
  const BlockLog log_;
  const uint64_t own_id_ = leading_bits(random_digest()) | 1;

  std::mutex writing_;  // Taken before `mutex_`, so that readers do not wait for the disk.
  uint64_t reserved_ = 0;
  bool cache_usable_;

  std::mutex mutex_;
  File data_, log_file_, overflow_;  // Each stays as it is once it is open.
  uint64_t replayed_ = 0;
  BlockIndex index_;
  BlockLog::History history_;
};

}  // namespace graftfs
