#include "fs/cache/inventory.h"

#include <algorithm>

#include "base/error.h"

namespace graftfs {
namespace {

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

CacheItem measure_entry(const Path& path, const Digest& key) {
  const EntryRecord record = read_entry_record(path / kEntryRecordFile);
  return {key, record, record.kind == kCloneKind ? record.reserved : disk_bytes_of(path)};
}

}  // namespace

Inventory::Inventory(const Path& folder)
    : overhead_(kOwnFoldersBytes + disk_bytes_of(folder / kNotesFolder)), reach_(overhead_) {
  const LockFile locks(folder);
  for (const Path& path : children_of(folder)) {
    const std::optional<Digest> key = parse_digest(path.filename().native());
    if (!key) continue;
    CacheItem& item = items_.emplace_back(measure_entry(path, *key));
    item.last_used = nanoseconds(status_or_zeros(path / kEntryRecordFile).st_mtim);
    item.in_use = locks.is_locked_elsewhere(LockFile::use_of(*key));
    item.finished = status_or_zeros(path / kFinishedShardFile).st_nlink > 0;
    reach_ += item.disk_bytes;
  }
  reach_ += std::filesystem::space(folder).available;
  std::ranges::sort(items_, {}, &CacheItem::last_used);
}

uint64_t Inventory::total() const {
  uint64_t total = overhead_;
  for (const CacheItem& item : items_) total += item.charge();
  return total;
}

uint64_t charge_of(const Path& folder, const Digest& key) {
  return measure_entry(folder / to_hex(key), key).charge();
}

bool evict(const Path& folder, const LockFile& locks, const Digest& key) {
  if (!locks.lock(LockFile::use_of(key), LockFile::Mode::Exclusive)) return false;
  std::error_code error;
  // Unlinked and never truncated, since a reader may still have the file mapped.
  std::filesystem::remove_all(folder / to_hex(key), error);
  locks.unlock(LockFile::use_of(key));
  return !error;
}

}  // namespace graftfs
