#include "fs/cache/quota.h"

#include <algorithm>
#include <array>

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

constexpr auto kInventoryTimeout = std::chrono::seconds(10);
// Counting takes at most a twentieth of the time, however many entries there are.
constexpr int kPausePerCount = 20;
constexpr auto kPauseWithRoom = std::chrono::seconds(2);

// A total and its checksum.
using TotalRecord = std::array<uint64_t, 2>;

TotalRecord total_record(uint64_t total) { return {total, placed_checksum({}, total, {})}; }

std::optional<uint64_t> read_total(const File& file) {
  TotalRecord record{};
  if (static_cast<size_t>(file.status().st_size) < sizeof record) return std::nullopt;
  file.read(0, std::as_writable_bytes(std::span(record)));
  return record == total_record(record[0]) ? std::optional(record[0]) : std::nullopt;
}

void write_total(const File& file, uint64_t total) {
  const TotalRecord record = total_record(total);
  file.write(0, std::as_bytes(std::span(record)));
}

}  // namespace

CacheInventory::CacheInventory(const Path& folder)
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

uint64_t CacheInventory::total() const {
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

uint64_t Quota::count() {
  const Clock::time_point start = Clock::now();
  const CacheInventory inventory(folder_);
  limit_ = inventory.limit(wanted_limit_);
  unused_.clear();
  unused_bytes_ = 0;
  for (const CacheItem& item : inventory.items())
    if (!item.in_use) unused_bytes_ += unused_.emplace_back(item).charge();
  counted_at_ = Clock::now();
  counting_time_ = *counted_at_ - start;
  return inventory.total();
}

// Each entry is measured again, since another process may have evicted it or added to it.
uint64_t Quota::evict_down_to(uint64_t goal, uint64_t total, const LockFile& locks) {
  for (; total > goal && !unused_.empty(); unused_.pop_front()) {
    const CacheItem& item = unused_.front();
    const uint64_t charge = charge_of(folder_, item.key);
    if (evict(folder_, locks, item.key)) total -= std::min(total, charge);
    unused_bytes_ -= item.charge();
  }
  return total;
}

bool Quota::reserve(const Digest& key, uint64_t bytes, const std::function<void()>& record) {
  const std::lock_guard lock(mutex_);
  const LockFile locks(folder_);
  if (!locks.lock(LockFile::kInventory, LockFile::Mode::Exclusive, kInventoryTimeout))
    fail("{}: it cannot be written, or another process keeps it locked", folder_.native());

  const uint64_t held = charge_of(folder_, key), growth = bytes - std::min(bytes, held);
  std::optional<uint64_t> total = read_total(locks.file());
  Clock::duration pause = kPausePerCount * counting_time_;
  if (total && *total + growth <= limit_) pause = std::max<Clock::duration>(pause, kPauseWithRoom);
  if (!total || !counted_at_ || Clock::now() - *counted_at_ > pause) total = count();

  if (growth <= limit_ && *total + growth <= limit_ + unused_bytes_)
    total = evict_down_to(limit_ - growth, *total, locks);
  const bool fits = *total + growth <= limit_;
  // The total is written first, so that a crash in between leaves it too high rather than too low.
  write_total(locks.file(), *total + (fits ? growth : 0));
  if (fits) record();
  return fits;
}

}  // namespace graftfs
