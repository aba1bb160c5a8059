#include "fs/cache/cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "fs/cache/finished_shard.h"

namespace graftfs {
namespace {

// The format's version. A release that changes the format takes a new folder.
constexpr std::string_view kFormatFolder = "v1";
// The kernel searches a file's locks one by one.
constexpr size_t kMaxHeldEntries = 20'000;
constexpr auto kEvictionTimeout = std::chrono::seconds(5);
// The entry's folder and record, and the rounding of its files up to whole blocks.
constexpr uint64_t kEntryOverheadBytes = 20 * kKiB;
constexpr uint64_t kMaxNoteBytes = 64 * kMiB;

void create_private_folder(const Path& path) {
  if (::mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) fail_errno(path, "create");
}

}  // namespace

class Cache::Entry final : public CacheEntry {
 public:
  // The cache has already counted it among the holders.
  Entry(std::shared_ptr<Cache> cache, const Digest& key, EntryRecord record)
      : cache_(std::move(cache)),
        key_(key),
        record_(std::move(record)),
        folder_(cache_->folder_ / to_hex(key)) {}

  ~Entry() override {
    mark_used();
    unlock();
    const std::lock_guard lock(cache_->mutex_);
    if (--cache_->holders_[key_] > 0) return;
    cache_->holders_.erase(key_);
    cache_->locks_->unlock(LockFile::use_of(key_));
  }

  const Path& folder() const override { return folder_; }

  bool reserve(uint64_t bytes) override {
    try {
      cache_->create_folder();
      cache_->renew_locks();
      const EntryRecord record{record_.kind, record_.label, bytes + kEntryOverheadBytes};
      return cache_->quota_.reserve(key_, record.reserved, [&] {
        create_private_folder(folder_);
        replace_file(folder_ / kEntryRecordFile, encode_entry_record(record));
      });
    } catch (const OutOfDescriptors& error) {
      logger().warn("{}", error.what());
      return false;
    } catch (const std::exception& error) {
      logger().debug("{}", describe(error));
      return false;
    }
  }

  bool try_lock() override {
    const std::lock_guard lock(cache_->mutex_);
    if (!writing_ && !cache_->writers_.contains(key_) &&
        cache_->locks_->lock(LockFile::writer_of(key_), LockFile::Mode::Exclusive)) {
      writing_ = cache_->writers_.insert(key_).second;
    }
    return writing_;
  }

  void unlock() override {
    const std::lock_guard lock(cache_->mutex_);
    if (!std::exchange(writing_, false)) return;
    cache_->writers_.erase(key_);
    cache_->locks_->unlock(LockFile::writer_of(key_));
  }

  // An entry that is held cannot be evicted, so its last use is the moment it is let go.
  void mark_used() const {
    ::utimensat(AT_FDCWD, (folder_ / kEntryRecordFile).c_str(), nullptr, 0);
  }

 private:
  std::shared_ptr<Cache> cache_;
  Digest key_;
  EntryRecord record_;
  Path folder_;
  bool writing_ = false;
};

Cache::Cache(Path root, std::optional<uint64_t> limit)
    : root_(std::move(root)),
      folder_(root_ / kFormatFolder),
      limit_(limit),
      quota_(folder_, limit) {
  // Whoever can write to the cache decides which weights are served.
  struct stat status {};
  if (!is_off() && ::stat(folder_.c_str(), &status) == 0 && status.st_uid != ::geteuid())
    fail("{}: this cache belongs to another user; choose another with --cache", root_.native());
}

void Cache::create_folder() const {
  std::error_code reported_below;
  std::filesystem::create_directories(root_.parent_path(), reported_below);
  create_private_folder(root_);
  create_private_folder(folder_);
}

void Cache::open_lock_file() {
  locks_ = LockFile(folder_);
  if (!keeper_) return;
  if (const auto old = std::exchange(kept_locks_, keeper_->keep(locks_->file())))
    keeper_->drop(*old);
}

bool Cache::open_locks() {
  if (locks_ || unusable_) return !unusable_;
  try {
    create_folder();
    open_lock_file();
  } catch (const Error& error) {
    logger().warn("going on without a cache: {}", error.what());
    unusable_ = true;
  }
  return !unusable_;
}

// Someone may have deleted the whole cache. Locks on the old file no longer protect anything.
void Cache::renew_locks() {
  const std::lock_guard lock(mutex_);
  if (is_still_linked(locks_->file())) return;
  open_lock_file();
  for (const auto& [key, count] : holders_)
    locks_->lock(LockFile::use_of(key), LockFile::Mode::Shared);
  for (const Digest& key : writers_)
    locks_->lock(LockFile::writer_of(key), LockFile::Mode::Exclusive);
}

bool Cache::is_writable() {
  const std::lock_guard lock(mutex_);
  return !is_off() && open_locks() && (::fcntl(locks_->file().fd(), F_GETFL) & O_ACCMODE) == O_RDWR;
}

std::optional<std::string> Cache::recall(const Digest& key) {
  if (is_off()) return std::nullopt;
  try {
    return decode_note(key, read_file(folder_ / kNotesFolder / to_hex(key), kMaxNoteBytes));
  } catch (const Error&) {
    return std::nullopt;
  }
}

void Cache::remember(const Digest& key, std::string_view note) {
  if (is_off()) return;
  try {
    create_folder();
    create_private_folder(folder_ / kNotesFolder);
    replace_file(folder_ / kNotesFolder / to_hex(key), encode_note(key, note));
  } catch (const Error& error) {
    logger().debug("{}", error.what());
  }
}

std::shared_ptr<CacheEntry> Cache::entry(const Digest& key, std::string_view kind,
                                         std::string_view label) {
  {
    const std::lock_guard lock(mutex_);
    if (is_off() || holders_.size() >= kMaxHeldEntries || !open_locks() ||
        !locks_->lock(LockFile::use_of(key), LockFile::Mode::Shared, kEvictionTimeout)) {
      return nullptr;
    }
    ++holders_[key];
  }
  const auto held = std::make_shared<Entry>(shared_from_this(), key,
                                            EntryRecord{std::string(kind), std::string(label)});
  held->mark_used();
  return held;
}

std::shared_ptr<CacheEntry> Cache::existing_entry(const Digest& key) {
  return !is_off() && holds(key, "") ? entry(key, "", "") : nullptr;
}

bool Cache::is_used_elsewhere(const Digest& key) {
  const std::lock_guard lock(mutex_);
  return !open_locks() || locks_->is_locked_elsewhere(LockFile::use_of(key));
}

bool Cache::holds(const Digest& key, std::string_view name) const {
  return ::access((folder_ / to_hex(key) / name).c_str(), F_OK) == 0;
}

Cache::Listing Cache::list() const {
  if (!std::filesystem::exists(folder_)) return {{}, limit_};
  const CacheInventory inventory(folder_);
  return {inventory.items(), inventory.limit(limit_)};
}

std::vector<CacheItem> Cache::prune() const {
  if (!std::filesystem::exists(folder_)) return {};
  if (limit_.value_or(0) == 0) std::filesystem::remove_all(folder_ / kNotesFolder);
  const CacheInventory inventory(folder_);
  const LockFile locks(folder_);
  std::vector<CacheItem> evicted;
  uint64_t total = inventory.total();
  for (const CacheItem& item : inventory.items())
    if (total > limit_.value_or(0) && evict(folder_, locks, item.key))
      total -= evicted.emplace_back(item).charge();
  return evicted;
}

void Cache::discard(const Digest& key) const {
  if (holds(key, "")) evict(folder_, LockFile(folder_), key);
}

Digest key_with_downloads(const Digest& digest, const std::vector<const SourceFile*>& sources) {
  std::set<Digest> downloads;
  for (const SourceFile* source : sources)
    if (const auto download = source->download()) downloads.insert(download->id);
  if (downloads.empty()) return digest;
  Hasher hasher;
  hasher.add("unchecked").add(digest);
  for (const Digest& id : downloads) hasher.add(id);
  return hasher.finish();
}

}  // namespace graftfs
