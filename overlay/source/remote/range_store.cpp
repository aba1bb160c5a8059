#include "overlay/source/remote/range_store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "base/buffer.h"
#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

namespace graftfs {
namespace {

constexpr const char* kRangeDataName = "data";
constexpr const char* kRangeLogName = "pieces";
constexpr uint64_t kMaxRangeLogBytes = 64 * kMiB;
constexpr uint64_t kDiskBlockBytes = 4 * kKiB;

// No more disk than this is needed to store the ranges and log them.
uint64_t disk_bound(const Ranges& ranges) {
  uint64_t blocks = 0, covered = 0, entries = 0;
  for (const ByteRange& range : ranges) {
    const uint64_t first = std::max(covered, range.offset / kDiskBlockBytes);
    covered = ceil_div(end_of(range), kDiskBlockBytes);
    blocks += covered - first;
    entries += ceil_div(range.length, kMaxBlockBytes);
  }
  return (blocks + ceil_div(entries * BlockLog::kEntryBytes, kDiskBlockBytes)) * kDiskBlockBytes;
}

uint64_t disk_taken(const File& file) {
  return file ? static_cast<uint64_t>(file.status().st_blocks) * S_BLKSIZE : 0;
}

}  // namespace

// The default is not /tmp, which is often in memory.
Path overflow_folder() { return first_variable({"TMPDIR"}, "/var/tmp"); }

RangeStore::RangeStore(std::shared_ptr<CacheEntry> entry, const Digest& identity,
                       uint64_t file_size)
    : entry_(std::move(entry)),
      file_size_(file_size),
      log_(identity, file_size),
      cache_usable_(entry_ != nullptr) {}

void RangeStore::open_existing() {
  const auto open = [&](const char* name, int flags) {
    File file = File::try_open(entry_->folder() / name, O_RDWR | flags);
    return file ? std::move(file) : File::try_open(entry_->folder() / name, O_RDONLY | O_NONBLOCK);
  };
  if (!data_) data_ = open(kRangeDataName, 0);
  if (data_ && !log_file_) log_file_ = open(kRangeLogName, O_APPEND);
}

// Learns what other processes have stored. Needs `mutex_`.
void RangeStore::catch_up() {
  if (entry_) open_existing();
  if (!log_file_) return;
  const auto size = std::min<uint64_t>(log_file_.status().st_size, kMaxRangeLogBytes);
  while (replayed_ + BlockLog::kEntryBytes <= size) {
    Buffer text(std::min(size - replayed_, kMiB));
    try {
      log_file_.read(replayed_, text.bytes());
    } catch (const Error& error) {
      logger().debug("{}", error.what());
      return;
    }
    replayed_ += log_.replay(text.bytes(), index_, history_);
  }
}

Ranges RangeStore::missing(const Ranges& ranges) {
  const std::lock_guard lock(mutex_);
  catch_up();
  return index_.missing(ranges);
}

std::optional<StoredBlock> RangeStore::block_at(uint64_t offset) {
  const std::lock_guard lock(mutex_);
  if (auto block = index_.at(offset)) return block;
  catch_up();
  return index_.at(offset);
}

const File& RangeStore::file_of(const StoredBlock& block) const {
  return block.temporary ? overflow_ : data_;
}

// Reads a whole block, and forgets it if it is damaged.
bool RangeStore::load(const StoredBlock& block, Bytes out) {
  const File& file = file_of(block);
  const int64_t change_time = file.change_time();
  bool sound = false;
  try {
    file.read(block.offset, out);
    sound = log_.checksum(block.offset, out) == block.checksum;
  } catch (const Error& error) {
    logger().debug("{}", error.what());
  }
  const std::lock_guard lock(mutex_);
  if (sound) {
    index_.mark_checked(block, change_time);
    return true;
  }
  logger().debug("{}: damaged at byte {}", file.path().string(), block.offset);
  index_.remove(block);
  if (!block.temporary) append(log_.withdrawal(block));
  return false;
}

size_t RangeStore::read(uint64_t offset, Bytes out) {
  while (const auto block = block_at(offset)) {
    const Bytes part = out.first(std::min<uint64_t>(out.size(), block->end() - offset));
    const File& file = file_of(*block);
    const auto unchanged = [&] { return file.change_time() == block->checked_at; };
    if (unchanged()) {
      file.read(offset, part);
      if (unchanged()) return part.size();
    }
    Buffer whole(block->length);
    if (load(*block, whole.bytes())) {
      std::ranges::copy(whole.bytes().subspan(offset - block->offset, part.size()), part.begin());
      return part.size();
    }
  }
  return 0;
}

void RangeStore::page_in(ByteRange range) {
  if (const auto block = block_at(range.offset))
    file_of(*block).page_in(range.offset, range.length);
}

void RangeStore::drop_damaged(const Ranges& ranges) {
  for (const ByteRange& range : ranges) {
    for (uint64_t offset = range.offset; offset < end_of(range);) {
      std::byte first{};
      const bool here = read(offset, {&first, 1}) > 0;
      const std::lock_guard lock(mutex_);
      const auto block = here ? index_.at(offset) : std::nullopt;
      offset = block ? block->end() : index_.next_start(offset);
    }
  }
}

// A lost entry only costs a download, so failure is not an error.
void RangeStore::append(const std::string& entry) const {
  if (::write(log_file_.fd(), entry.data(), entry.size()) < 0) {
    logger().debug("{}: cannot append", log_file_.path().string());
  }
}

// Needs `writing_`. Measures the files, since other processes add to them too.
bool RangeStore::reserve(uint64_t more) {
  if (!cache_usable_) return false;
  uint64_t needed = more;
  {
    const std::lock_guard lock(mutex_);
    open_existing();
    needed += disk_taken(data_) + disk_taken(log_file_);
  }
  if (needed <= reserved_) return true;
  // Growing in steps spares the cache a look for room at every block.
  const uint64_t ample = std::max(needed, std::min(reserved_ + reserved_ / 8, file_size_));
  for (const uint64_t bytes : {ample, needed}) {
    if (entry_->reserve(bytes)) {
      reserved_ = bytes;
      return true;
    }
  }
  return cache_usable_ = false;
}

bool RangeStore::make_room(const Ranges& ranges) {
  const std::lock_guard lock(writing_);
  return reserve(disk_bound(ranges));
}

bool RangeStore::write_to_cache(const StoredBlock& block, ConstBytes bytes) {
  try {
    if (!reserve(disk_bound({{block.offset, block.length}}))) return false;
    {
      const std::lock_guard lock(mutex_);
      const Path& folder = entry_->folder();
      if (!data_) data_ = File(folder / kRangeDataName, O_RDWR | O_CREAT);
      if (!log_file_) log_file_ = File(folder / kRangeLogName, O_RDWR | O_CREAT | O_APPEND);
    }
    data_.write(block.offset, bytes);
  } catch (const Error& error) {
    logger().warn("{}; the rest of this download is kept in {} for now", error.what(),
                  overflow_folder().string());
    return cache_usable_ = false;
  }
  append(log_.entry(block));
  const std::lock_guard lock(mutex_);
  index_.add(block);
  return true;
}

void RangeStore::write_to_overflow(StoredBlock block, ConstBytes bytes) {
  try {
    if (!overflow_) {
      std::string name = overflow_folder() / "graftfs-download-XXXXXX";
      const int fd = ::mkostemp(name.data(), O_CLOEXEC);
      if (fd < 0) fail_errno(overflow_folder(), "make a file");
      ::unlink(name.c_str());
      overflow_ = File::adopt(fd, name);
      // From here on we have bytes that nobody else has, so those who come later take another id.
      const std::lock_guard lock(mutex_);
      if (log_file_) append(log_.withdrawal({0, 0, own_id_}));
    }
    overflow_.write(block.offset, bytes);
  } catch (const Error& error) {
    fail("{}; make room in the cache (--cache, --cache-size) or set TMPDIR", error.what());
  }
  block.temporary = true;
  const std::lock_guard lock(mutex_);
  index_.add(block);
}

void RangeStore::write(uint64_t offset, ConstBytes bytes) {
  while (!bytes.empty()) {
    const ConstBytes part = bytes.first(std::min<uint64_t>(bytes.size(), kMaxBlockBytes));
    const StoredBlock block{offset, part.size(), log_.checksum(offset, part)};
    const std::lock_guard lock(writing_);
    if (!missing({{offset, part.size()}}).empty() && !write_to_cache(block, part)) {
      write_to_overflow(block, part);
    }
    offset += part.size();
    bytes = bytes.subspan(part.size());
  }
}

uint64_t RangeStore::download_id() {
  const std::scoped_lock lock(writing_, mutex_);
  catch_up();
  if (log_file_ && history_.id == 0) {
    append(log_.mark(own_id_));
    catch_up();
  }
  return history_.id != 0 && !overflow_ ? history_.id : own_id_;
}

bool RangeStore::is_discarded() {
  const std::lock_guard lock(mutex_);
  catch_up();
  return history_.failed;
}

void RangeStore::discard() {
  const std::lock_guard lock(mutex_);
  catch_up();
  // If another process was first, the files of those names are a new download's.
  if (!log_file_ || history_.failed) return;
  // In this order, a crash leaves neither the download's id nor its failure for later processes.
  for (const char* name : {kRangeLogName, kRangeDataName}) {
    ::unlink((entry_->folder() / name).c_str());
  }
  append(log_.mark(0));
}

const File* RangeStore::whole_file() {
  const std::scoped_lock lock(writing_, mutex_);
  const bool whole = data_ && !overflow_ && index_.missing({{0, file_size_}}).empty() &&
                     static_cast<uint64_t>(data_.status().st_size) == file_size_;
  return whole ? &data_ : nullptr;
}

}  // namespace graftfs
