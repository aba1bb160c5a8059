#include "fs/cache/inventory.h"

#include <algorithm>

#include "codec/error.h"

namespace graftfs {
namespace {

constexpr auto kInventoryPatience = std::chrono::seconds(10);
constexpr uint64_t kOwnFoldersBytes = 16 * kKiB;

// Files may vanish at any moment, so whatever cannot be read counts as absent.
std::vector<Path> children_of(const Path& folder) {
  std::vector<Path> children;
  std::error_code error;
  for (std::filesystem::directory_iterator next(folder, error), end; !error && next != end;
       next.increment(error)) {
    children.push_back(next->path());
  }
  return children;
}

struct stat status_or_zeros(const Path& path) {
  struct stat status {};
  ::lstat(path.c_str(), &status);
  return status;
}

uint64_t disk_bytes_of(const Path& folder) {
  uint64_t blocks = status_or_zeros(folder).st_blocks;
  for (const Path& child : children_of(folder)) blocks += status_or_zeros(child).st_blocks;
  return blocks * 512;
}

EntryRecord read_entry_record(const Path& path) {
  try {
    return decode_entry_record(read_file(path, 64 * kKiB));
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

Inventory::Inventory(Path folder)
    : folder_(std::move(folder)),
      locks_(folder_),
      overhead_(kOwnFoldersBytes + disk_bytes_of(folder_ / kNotesFolder)) {
  // A read-only cache allows only the shared lock, which is enough to look.
  if (!locks_.lock(LockFile::kInventory, LockFile::Mode::Exclusive, kInventoryPatience) &&
      (errno != EBADF || !locks_.lock(LockFile::kInventory, LockFile::Mode::Shared))) {
    fail("{}: another process keeps the cache locked", folder_.native());
  }
  for (const Path& path : children_of(folder_)) {
    const std::optional<Digest> key = parse_digest(path.filename().native());
    if (!key) continue;
    const EntryRecord record = read_entry_record(path / kEntryRecordFile);
    items_.push_back({*key, record,
                      record.kind == kCloneKind ? record.reserved : disk_bytes_of(path),
                      nanoseconds(status_or_zeros(path / kEntryRecordFile).st_mtim),
                      locks_.is_locked_elsewhere(LockFile::use_of(*key)),
                      status_or_zeros(path / kFinishedShardFile).st_nlink > 0});
  }
  std::ranges::sort(items_, {}, &CacheItem::last_used);
}

uint64_t Inventory::limit(std::optional<uint64_t> wanted) const {
  uint64_t reach = std::filesystem::space(folder_).available + overhead_;
  for (const CacheItem& item : items_) reach += item.disk_bytes;
  return std::min(wanted.value_or(reach / 2), reach);
}

bool Inventory::make_room(const Digest& key, uint64_t bytes, uint64_t limit) {
  std::erase_if(items_, [&](const CacheItem& item) { return item.key == key; });
  uint64_t kept = overhead_ + bytes;
  for (const CacheItem& item : items_) kept += item.in_use ? item.charge() : 0;
  if (kept > limit) return false;
  trim(limit - bytes);
  uint64_t total = overhead_ + bytes;
  for (const CacheItem& item : items_) total += item.charge();
  return total <= limit;
}

std::vector<CacheItem> Inventory::trim(uint64_t limit) {
  uint64_t total = overhead_;
  for (const CacheItem& item : items_) total += item.charge();
  std::vector<CacheItem> evicted, kept;
  for (CacheItem& item : items_) {
    const uint64_t place = LockFile::use_of(item.key);
    std::error_code error;
    const bool may_go = total > limit && locks_.lock(place, LockFile::Mode::Exclusive);
    if (may_go) {
      // Unlinked and never truncated, since a reader may still have the file mapped.
      std::filesystem::remove_all(folder_ / to_hex(item.key), error);
      locks_.unlock(place);
    }
    if (may_go && !error) total -= item.charge();
    (may_go && !error ? evicted : kept).push_back(std::move(item));
  }
  items_ = std::move(kept);
  return evicted;
}

}  // namespace graftfs
