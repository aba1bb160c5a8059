#pragma once

#include <map>
#include <mutex>
#include <set>

#include "fs/cache/quota.h"
#include "overlay/source/cache_store.h"
#include "overlay/source/journal.h"
#include "overlay/source/source_file.h"

namespace graftfs {

// A folder of entries that processes share. It is only an optimisation: when it cannot be read
// or written, callers do without it.
class Cache final : public CacheStore, public std::enable_shared_from_this<Cache> {
 public:
  // A limit of 0 turns the cache off. Nothing is created until something is stored.
  Cache(Path root, std::optional<uint64_t> limit);

  const Path& root() const { return root_; }
  // Where `run` has the folders that hold links to entries, which must be on the same disk.
  Path run_folders() const { return root_ / "run"; }
  bool is_off() const { return limit_ == 0; }
  bool is_writable();
  // Has the keeper hold our locks too, so that nothing in use is evicted before a successor has
  // its own. Call it before any entry is made.
  void share_locks_with(std::shared_ptr<FileKeeper> keeper) { keeper_ = std::move(keeper); }

  std::optional<std::string> recall(const Digest& key) override;
  void remember(const Digest& key, std::string_view note) override;
  std::shared_ptr<CacheEntry> entry(const Digest& key, std::string_view kind,
                                    std::string_view label) override;
  // Like entry(), but null unless it exists, so that nothing is created.
  std::shared_ptr<CacheEntry> existing_entry(const Digest& key);
  bool is_used_elsewhere(const Digest& key);
  // Whether the entry has a file of that name.
  bool holds(const Digest& key, std::string_view name) const;

  struct Listing {
    std::vector<CacheItem> items;  // Least recently used first.
    std::optional<uint64_t> limit;
  };
  Listing list() const;
  // Evicts what is not in use: down to the limit if one was given, else all of it.
  std::vector<CacheItem> prune() const;
  // Evicts one entry, unless it is in use.
  void discard(const Digest& key) const;

 private:
  class Entry;

  void create_folder() const;
  bool open_locks();
  void renew_locks();
  void open_lock_file();

  Path root_, folder_;
  std::optional<uint64_t> limit_;
  Quota quota_;

  std::mutex mutex_;
  bool unusable_ = false;
  std::optional<LockFile> locks_;
  std::shared_ptr<FileKeeper> keeper_;
  std::optional<uint64_t> kept_locks_;
  // One open file holds all of this process's locks, so its own claims are counted here.
  std::map<Digest, size_t> holders_;
  std::set<Digest> writers_;
};

// What is computed from downloads is stored under a key that also names those very downloads. If
// one then fails its hash, nobody asks for the key again. Without downloads, this is `digest`.
Digest key_with_downloads(const Digest& digest, const std::vector<const SourceFile*>& sources);

}  // namespace graftfs
