#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>

#include "base/progress.h"
#include "overlay/source/journal.h"
#include "overlay/source/remote/listing.h"
#include "overlay/source/remote/range_store.h"

namespace graftfs {

// A file on the Hub. A read downloads what it lacks. All of it is thread-safe.
class HubFile : public SourceFile {
 public:
  // Files up to this size, apart from shards, are downloaded whole and checked before any use.
  static constexpr uint64_t kSmallBytes = 4 * kMiB;

  // `cache` may be null.
  HubFile(Facts known, ListedFile listed, Url url, std::shared_ptr<HubClient> client,
          std::shared_ptr<CacheStore> cache, std::shared_ptr<Journal> journal);

  void read(uint64_t offset, Bytes out) const override;
  void page_in(ByteRange range) const override { store_.page_in(range); }
  void check_unchanged() const override;
  bool is_stale() const override;
  std::optional<Download> download() const override;
  void check_download() const override;
  std::optional<std::chrono::seconds> lazy_deadline() const override;
  void fetch(ByteRange range) const override;
  bool is_download() const override { return true; }
  const File* local() const override { return checked_file_; }
  uint64_t missing_bytes(const std::vector<ByteRange>& ranges) const override;

  // What is still to download for `ranges`, counting whatever the cache holds damaged.
  Ranges lacking(const Ranges& ranges) const;
  // Whether `ranges` will go to the cache, and not to a temporary file.
  bool make_room(const Ranges& ranges) const { return store_.make_room(ranges); }
  // Downloads in one request what `request` still lacks. `wanted` is all that this file is going
  // to need, which is taken at once from a server that only sends whole files.
  void fetch_ahead(const Ranges& request, const Ranges& wanted, Progress& progress) const;
  // How much check_if_whole would read.
  uint64_t unchecked_bytes() const;
  // Once every byte is here, throws unless they have the hash that the listing gives.
  void check_if_whole(Progress* progress = nullptr) const;
  // Throws if the journal's plan served unchecked bytes of another download. That one may have
  // failed its hash, and the kernel may still have its pages.
  void require_same_download() const;
  // From now on a read has a deadline, and downloads ahead within `used`.
  void start_serving(Ranges used, bool lazy) const;

 private:
  class WindowClaim;

  bool is_small() const;
  void read_or_fetch(uint64_t offset, Bytes out) const;
  Ranges whole() const { return {{0, facts().size}}; }
  Ranges missing(const Ranges& ranges) const;
  Ranges ranges_to_fetch(ByteRange needed, ByteRange window) const;
  void fetch_window(ByteRange needed) const;
  void fetch_request(const Ranges& request, Deadline deadline, Progress* progress) const;
  bool fetch_small(Deadline deadline) const;
  void fetch_blocks(const Ranges& request, Deadline deadline, Progress* progress) const;
  [[noreturn]] void fail_to_keep() const;
  bool recall_check() const;
  [[noreturn]] void fail_wrong_hash() const;

  const ListedFile listed_;
  const Url url_;
  const std::shared_ptr<HubClient> client_;
  const std::shared_ptr<CacheStore> cache_;
  const std::shared_ptr<Journal> journal_;
  mutable RangeStore store_;

  mutable std::mutex mutex_;
  mutable std::condition_variable window_freed_;
  mutable std::set<uint64_t> busy_windows_;
  mutable Ranges used_;
  mutable std::atomic<bool> serving_ = false, lazy_ = false;

  mutable std::mutex single_pass_;
  mutable std::mutex checking_;
  mutable std::atomic<bool> checked_ = false, wrong_ = false, damaged_ = false;
  // The cache's file, once all of it has been checked, and its change time then.
  mutable std::atomic<const File*> checked_file_ = nullptr;
  mutable std::atomic<int64_t> checked_at_ = 0;
};

}  // namespace graftfs
