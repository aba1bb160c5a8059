#include "fs/cache/finished_shard.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "base/error.h"
#include "base/log.h"
#include "base/parallel.h"
#include "fs/cache/quota.h"

namespace graftfs {
namespace {

constexpr timespec kSealTime{.tv_sec = 1'000'000'000, .tv_nsec = 0};
constexpr std::string_view kStampFile = "stamp";

bool bears_seal(const struct stat& status, uint64_t size) {
  return static_cast<uint64_t>(status.st_size) == size &&
         nanoseconds(status.st_mtim) == nanoseconds(kSealTime);
}

// Null if the entry has none.
std::optional<std::string> read_stamp(const Path& entry) try {
  return read_file(entry / kStampFile, kKiB);
} catch (const Error&) {
  return std::nullopt;
}

// Without the stamp, the next process only checks the file again.
void write_stamp(const Path& entry, int64_t time) try {
  replace_file(entry / kStampFile, std::to_string(time));
} catch (const Error& error) {
  logger().debug("{}", error.what());
}

}  // namespace

std::shared_ptr<const FinishedShard> FinishedShard::open(const Path& entry,
                                                         std::shared_ptr<const ChunkMap> chunks,
                                                         int64_t vouched) {
  File file = File::try_open(entry / kFinishedShardFile, O_RDONLY | O_NONBLOCK);
  if (!file) return nullptr;
  auto shard = std::make_shared<FinishedShard>(std::move(file), entry, std::move(chunks), vouched);
  const Trust trust = shard->look();
  if (trust == Trust::Damaged) {
    shard->drop();
    return nullptr;
  }
  // An entry with neither checksums nor a stamp is trusted by its seal, and then gets a stamp. The
  // link is looked at last, since another process may have dropped the file and then replaced the
  // checksums.
  if (shard->lacks_checksums() && trust == Trust::Unchecked &&
      !std::filesystem::exists(entry / "sums") && !read_stamp(entry) &&
      is_still_linked(shard->file_))
    shard->vouch_for(shard->file_.change_time());
  return shard;
}

void FinishedShard::seal(const File& complete) {
  // Some FUSE file systems ignore a change of one time alone.
  const std::array times{timespec{.tv_nsec = UTIME_NOW}, kSealTime};
  if (::futimens(complete.fd(), times.data()) != 0) fail_errno(complete.path(), "set the time of");
}

void FinishedShard::publish(const File& sealed, const Path& entry, uint64_t size) {
  // Passthrough skips checksums, so the bytes must be on disk before the name is.
  sealed.sync();
  if (!bears_seal(sealed.status(), size) || !is_still_linked(sealed))
    fail("{}: changed while it was being finished", sealed.path().native());
  if (::rename(sealed.path().c_str(), (entry / kFinishedShardFile).c_str()) != 0)
    fail_errno(sealed.path(), "rename");
  write_stamp(entry, sealed.change_time());
}

FinishedShard::Trust FinishedShard::look() const {
  struct stat status {};
  if (::fstat(file_.fd(), &status) == 0 && !bears_seal(status, chunks_->file().size))
    is_damaged_ = true;
  const int64_t time = nanoseconds(status.st_ctim);
  if (time != vouched_ && read_stamp(entry_) == std::to_string(time)) vouched_ = time;
  has_other_names_ = status.st_nlink > 1;
  const bool is_vouched = time == vouched_;
  is_vouched_ = is_vouched;
  // Another thread may have stored the result of an earlier look by now.
  return trust_if(is_vouched);
}

FinishedShard::Trust FinishedShard::check(unsigned threads) const {
  if (look() == Trust::Vouched) return Trust::Vouched;
  const std::lock_guard lock(checking_);
  const int64_t time = file_.change_time();
  if (look() == Trust::Vouched) return Trust::Vouched;
  if (!is_damaged_ && has_right_bytes(threads)) {
    has_bad_piece_ = false;
    vouch_for(time);
  } else {
    drop();
  }
  return look();
}

void FinishedShard::vouch_for(int64_t time) const {
  vouched_ = time;
  if (look() == Trust::Vouched && leads_to(entry_ / kFinishedShardFile, file_))
    write_stamp(entry_, time);
}

void FinishedShard::change_metadata(const std::function<void()>& change) const {
  const bool was_vouched = look() == Trust::Vouched;
  change();
  if (was_vouched) vouch_for(file_.change_time());
}

bool FinishedShard::matches_sources(ByteRange range) const {
  Buffer held(range.length), fresh(range.length);
  chunks_->file().read(range.offset, fresh.bytes());
  if (!read(range.offset, held.bytes())) return false;
  if (text_of(held.bytes()) != text_of(fresh.bytes())) is_damaged_ = true;
  return !is_damaged_;
}

// Where a piece and its checksum differ, either may be the damaged one. And a reader may still have
// the file when its checksums are gone, since the entry was deleted or is being filled anew.
bool FinishedShard::has_right_piece(const ChunkMap::Chunk& chunk, size_t slot) const try {
  return (sums() && chunks_->load_piece(file_, sums(), chunk, slot).piece) ||
         matches_sources(chunks_->piece_range(chunk, slot));
} catch (const Error&) {
  is_damaged_ = true;
  return false;
}

// What a job has computed has checksums. All else is compared with its sources.
bool FinishedShard::has_right_bytes(unsigned threads) const {
  const ViewFile& shown = chunks_->file();
  std::atomic<bool> is_right = true;
  parallel_for(chunks_->chunk_count(), threads, [&](size_t index) {
    const ChunkMap::Chunk chunk = chunks_->chunk(index);
    for (size_t slot = 0; is_right && slot < chunk.piece_count(); ++slot)
      if (!has_right_piece(chunk, slot)) is_right = false;
  });
  if (shown.is_mixed()) return is_right;
  const ByteRange all{0, shown.size};
  for (const ByteRange& range : shown.computed() ? shown.copied_ranges(all) : Ranges{all}) {
    parallel_for(ceil_div(range.length, kMiB), threads, [&](size_t block) {
      const uint64_t offset = range.offset + block * kMiB;
      if (is_right && !matches_sources({offset, std::min(kMiB, end_of(range) - offset)}))
        is_right = false;
    });
  }
  return is_right && !is_damaged_;
}

const File& FinishedShard::sums() const {
  std::call_once(sums_opened_, [&] { sums_ = File::try_open(entry_ / "sums", O_RDONLY); });
  return sums_;
}

Piece FinishedShard::load(const ChunkMap::Chunk& chunk, size_t slot, bool needs_checksum) const {
  if (sums()) {
    const auto [piece, is_wrong] = chunks_->load_piece(file_, sums(), chunk, slot);
    if (is_wrong) has_bad_piece_ = true;
    if (!piece) drop();
    return piece;
  }
  if (needs_checksum) return nullptr;
  const ByteRange range = chunks_->piece_range(chunk, slot);
  const auto piece = std::make_shared<Buffer>(range.length);
  return read(range.offset, piece->bytes()) && trust() == Trust::Vouched ? piece : nullptr;
}

bool FinishedShard::read(uint64_t offset, Bytes out) const {
  try {
    file_.read(offset, out);
    return look() != Trust::Damaged;
  } catch (const Error&) {
    return false;
  }
}

void FinishedShard::drop() const {
  const Path path = entry_ / kFinishedShardFile;
  if (leads_to(path, file_) && ::unlink(path.c_str()) == 0)
    logger().warn("{} was damaged or cannot be checked, and has been dropped from the cache",
                  path.native());
}

bool leads_to(const Path& path, const File& file) {
  struct stat named {};
  struct stat held {};
  return ::stat(path.c_str(), &named) == 0 && ::fstat(file.fd(), &held) == 0 &&
         named.st_ino == held.st_ino;
}

}  // namespace graftfs
