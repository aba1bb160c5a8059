#include "fs/cache/cached_shard.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/text.h"
#include "fs/cache/chunk_map.h"

namespace graftfs {
namespace {

constexpr uint64_t kSumBytes = sizeof(uint64_t);

using Trust = FinishedShard::Trust;

constexpr auto kWriterIdleTime = std::chrono::seconds(1);
constexpr auto kRetryAfterFailure = std::chrono::seconds(10);

bool all_present(const std::vector<bool>& chunks) {
  return !chunks.empty() && std::find(chunks.begin(), chunks.end(), false) == chunks.end();
}

bool are_downloads_checked(const std::vector<const SourceFile*>& sources) {
  return std::ranges::all_of(sources, [](const SourceFile* source) {
    const auto download = source->download();
    return !download || download->is_checked;
  });
}

// Once its downloads have passed their hashes, a new entry takes the file's own digest.
Digest key_in(const Cache* cache, const ViewFile& file) {
  if (cache == nullptr || cache->is_off()) return file.digest;
  const std::vector<const SourceFile*> sources = file.sources();
  const Digest provisional = key_with_downloads(file.digest, sources);
  // A finished file is never added to, so it may be read with any download.
  if (provisional == file.digest || cache->holds(file.digest, kFinishedShardFile))
    return file.digest;
  return are_downloads_checked(sources) && !cache->holds(provisional, kEntryRecordFile)
             ? file.digest
             : provisional;
}

}  // namespace

// The two files of a shard that is being filled: the sparse `part`, and its `sums`, with a
// checksum for each piece. Nothing is synced, so every read is checked. Thread-safe.
class PartialShard {
 public:
  // Null if the entry has none.
  static std::shared_ptr<PartialShard> open(const Path& entry, const ChunkMap& chunks) {
    if (::access((entry / "part").c_str(), R_OK) != 0) return nullptr;
    try {
      return std::make_shared<PartialShard>(entry, chunks, O_RDONLY);
    } catch (const Error&) {
      return nullptr;
    }
  }

  // Opens it for writing, creating it if need be.
  static std::shared_ptr<PartialShard> create(const Path& entry, const ChunkMap& chunks) {
    // Checksums that outlived their bytes would only promise chunks that are not there. They are
    // not erased in place, since whoever still has the finished file checks it by them.
    std::error_code missing;
    if (std::filesystem::file_size(entry / "part", missing) != chunks.file().size)
      ::unlink((entry / "sums").c_str());
    auto partial = std::make_shared<PartialShard>(entry, chunks, O_RDWR | O_CREAT);
    partial->part_.resize(chunks.file().size);
    partial->sums_.resize(chunks.piece_count() * kSumBytes);
    return partial;
  }

  PartialShard(const Path& entry, const ChunkMap& chunks, int flags)
      : chunks_(chunks), part_(entry / "part", flags), sums_(entry / "sums", flags) {}

  // No more disk than this is needed for both files.
  static uint64_t disk_bound(const ChunkMap& chunks) {
    const ViewFile& file = chunks.file();
    // A hole saves only whole blocks.
    const uint64_t edges = file.is_mixed() ? 8 * kKiB * file.extents.size() : 0;
    return std::min(file.size, file.cached_size() + edges) + chunks.piece_count() * kSumBytes;
  }

  // The chunks that have all their checksums, which does not prove their bytes.
  std::vector<bool> listed_chunks() const {
    std::vector<uint64_t> sums(chunks_.piece_count());
    std::vector<bool> listed(chunks_.chunk_count());
    try {
      sums_.read(0, std::as_writable_bytes(std::span(sums)));
    } catch (const Error&) {
      return listed;
    }
    for (size_t index = 0; index < listed.size(); ++index) {
      const ChunkMap::Chunk chunk = chunks_.chunk(index);
      listed[index] = std::ranges::count(
                          std::span(sums).subspan(chunk.first_piece, chunk.piece_count()), 0) == 0;
    }
    return listed;
  }

  // Null unless the piece is there and sound.
  Piece load(const ChunkMap::Chunk& chunk, size_t slot) const {
    return chunks_.load_piece(part_, sums_, chunk, slot).piece;
  }

  void store(const ChunkMap::Chunk& chunk, const std::vector<Piece>& pieces) const {
    std::vector<uint64_t> sums;
    for (size_t slot = 0; slot < pieces.size(); ++slot) {
      const uint64_t offset = chunks_.piece_range(chunk, slot).offset;
      sums.push_back(chunks_.checksum(offset, pieces[slot]->bytes()));
      part_.write(offset, pieces[slot]->bytes());
    }
    sums_.write(chunk.first_piece * kSumBytes, std::as_bytes(std::span(sums)));
  }

  void forget(const ChunkMap::Chunk& chunk) const {
    const std::vector<uint64_t> missing(chunk.piece_count());
    sums_.write(chunk.first_piece * kSumBytes, std::as_bytes(std::span(missing)));
  }

  // Writes what is stored to the disk, a slice at a time. A process cannot end during a sync, so
  // the sync must find little to do.
  void flush() const {
    constexpr off_t kSlice = 16 * kMiB;
    const auto ask = [&](off_t offset, unsigned flags) {
      // The kernel reports a failed write once, so the sync would not find it again.
      if (::sync_file_range(part_.fd(), offset, kSlice, flags) != 0 &&
          (errno == EIO || errno == ENOSPC || errno == EDQUOT))
        fail_errno(part_.path(), "write");
    };
    for (off_t offset = 0; std::cmp_less(offset, chunks_.file().size); offset += kSlice) {
      ask(offset, SYNC_FILE_RANGE_WRITE);
      if (offset > 0) ask(offset - kSlice, SYNC_FILE_RANGE_WAIT_AFTER);
    }
  }

  // Checks every piece and turns the files into a finished shard. If any chunks are unsound, it
  // returns them instead.
  std::vector<size_t> publish(unsigned threads) const {
    const ViewFile& file = chunks_.file();
    // The header and the padding are written last, since they have no checksums. A mixed file
    // serves them from its plan.
    for (const Extent& extent : file.extents)
      if (!extent.is_computed() && !file.is_mixed())
        part_.write(extent.offset, bytes_of(read_all(*extent.data)));
    part_.resize(file.size);
    flush();
    FinishedShard::seal(part_);
    std::vector<size_t> unsound;
    std::mutex mutex;
    parallel_for(chunks_.chunk_count(), threads, [&](size_t index) {
      const ChunkMap::Chunk chunk = chunks_.chunk(index);
      size_t slot = 0;
      while (slot < chunk.piece_count() && load(chunk, slot)) ++slot;
      const std::lock_guard lock(mutex);
      if (slot < chunk.piece_count()) unsound.push_back(index);
    });
    if (unsound.empty()) FinishedShard::publish(part_, part_.path().parent_path(), file.size);
    return unsound;
  }

  void discard() const {
    for (const File* file : {&sums_, &part_})
      if (is_still_linked(*file)) ::unlink(file->path().c_str());
  }

 private:
  const ChunkMap& chunks_;
  File part_, sums_;
};

CachedShard::CachedShard(Cache* cache, const ViewFilePtr& file, std::string_view label)
    : chunks_(std::make_shared<ChunkMap>(file)),
      key_(key_in(cache, *file)),
      entry_(cache == nullptr ? nullptr
                              : cache->entry(key_, file->computed() ? "computed" : "copy", label)) {
}

CachedShard::CachedShard(Cache& cache, const ViewFilePtr& file)
    : chunks_(std::make_shared<ChunkMap>(file)),
      needs_checksums_(true),
      key_(key_in(&cache, *file)),
      entry_(cache.existing_entry(key_)) {}

CachedShard::State CachedShard::state() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

bool CachedShard::may_add() {
  return key_ != chunks_->file().digest || are_downloads_checked(chunks_->file().sources());
}

std::shared_ptr<const FinishedShard> CachedShard::finished() const {
  const std::lock_guard lock(mutex_);
  return finished_ && finished_->trust() != Trust::Damaged ? finished_ : nullptr;
}

std::shared_ptr<const FinishedShard> CachedShard::find_finished() {
  if (!entry_) return nullptr;
  std::shared_ptr<const FinishedShard> found = [&] {
    const std::lock_guard lock(mutex_);
    return finished_;
  }();
  if (found && found->look() == Trust::Damaged) found->drop();
  // A read-only cache keeps a damaged file, which must not be trusted anew.
  if (found && is_still_linked(found->file())) return finished();
  found = FinishedShard::open(entry_->folder(), chunks_, vouched_time_);
  std::shared_ptr<const FinishedShard> replaced;
  std::shared_ptr<PartialShard> outdated;
  const std::lock_guard lock(mutex_);
  if (found && state_ == State::Reading) {
    outdated.swap(partial_);
    present_.clear();
  }
  replaced = std::exchange(finished_, found);
  return found;
}

std::shared_ptr<const FinishedShard> CachedShard::check_finished(unsigned threads) {
  const std::shared_ptr<const FinishedShard> found = find_finished();
  if (found && found->trust() == Trust::Unchecked && found->lacks_checksums()) {
    found->drop();  // To make it anew costs no more than to check it, and gives it checksums.
    return nullptr;
  }
  return found && found->check(threads) == Trust::Vouched ? found : nullptr;
}

void CachedShard::close_finished() {
  std::shared_ptr<const FinishedShard> closed;
  const std::lock_guard lock(mutex_);
  closed.swap(finished_);
  if (closed) vouched_time_ = closed->vouched_time();
}

std::shared_ptr<const FinishedShard> CachedShard::adopt_finished(File file) const {
  return std::make_shared<FinishedShard>(std::move(file), entry_ ? entry_->folder() : Path(),
                                         chunks_);
}

std::shared_ptr<PartialShard> CachedShard::partial() {
  {
    const std::lock_guard lock(mutex_);
    if (partial_ || !entry_) return partial_;
  }
  auto opened = PartialShard::open(entry_->folder(), *chunks_);
  std::vector<bool> listed = opened ? opened->listed_chunks() : std::vector<bool>();
  const std::lock_guard lock(mutex_);
  if (!partial_) {
    partial_ = std::move(opened);
    present_ = std::move(listed);
  }
  return partial_;
}

bool CachedShard::has(size_t index) const {
  if (finished()) return true;
  const std::lock_guard lock(mutex_);
  return !present_.empty() && present_[index];
}

bool CachedShard::may_have(size_t index) const {
  return entry_ && (state() != State::Writing || has(index));
}

Piece CachedShard::load(size_t index, size_t slot) {
  const ChunkMap::Chunk chunk = chunks_->chunk(index);
  std::shared_ptr<const FinishedShard> whole = finished();
  if (!whole) {
    if (const auto files = partial()) {
      Piece piece = files->load(chunk, slot);
      const std::lock_guard lock(mutex_);
      if (!piece && partial_ == files) present_[index] = false;
      return piece;
    }
    if (!(whole = find_finished())) return nullptr;
  }
  Piece piece = whole->load(chunk, slot, needs_checksums_);
  if (!piece) find_finished();  // It may have been dropped, which makes room for a new one.
  return piece;
}

CachedShard::Claim CachedShard::claim() {
  if (!entry_) return Claim::NoRoom;
  if (state() != State::Reading) return Claim::Writing;
  const std::lock_guard role(role_mutex_);
  if (state() != State::Reading) return Claim::Writing;
  if (Clock::now() < retry_after_) return Claim::NoRoom;
  if (!entry_->try_lock()) return Claim::Busy;
  if (find_finished()) {
    entry_->unlock();
    return Claim::Finished;
  }
  try {
    if (!may_add())
      fail("its cached copy is gone, and its download has not yet passed its hash check");
    const uint64_t bytes = PartialShard::disk_bound(*chunks_);
    if (!entry_->reserve(bytes)) fail("the cache cannot take {} more", human_size(bytes));
    auto files = PartialShard::create(entry_->folder(), *chunks_);
    std::vector<bool> listed = files->listed_chunks();
    const std::lock_guard lock(mutex_);
    partial_.swap(files);
    present_ = std::move(listed);
    state_ = State::Writing;
    last_write_ = Clock::now();
    return Claim::Writing;
  } catch (const Error& error) {
    stop_writing(error.what());
    return Claim::NoRoom;
  }
}

// The caller holds `role_mutex_`.
void CachedShard::stop_writing(std::string_view failure) {
  if (!failure.empty()) {
    retry_after_ = Clock::now() + kRetryAfterFailure;
    if (!std::exchange(warned_, true))
      logger().warn("{} is not cached: {}", chunks_->file().path, failure);
  }
  // Whoever writes next may replace the files.
  std::shared_ptr<PartialShard> closed;
  {
    const std::lock_guard lock(mutex_);
    state_ = State::Reading;
    closed.swap(partial_);
    present_.clear();
  }
  entry_->unlock();
}

bool CachedShard::store(size_t index, const std::vector<Piece>& pieces) {
  std::shared_ptr<PartialShard> files;
  while (!files) {
    if (claim() != Claim::Writing) return false;
    const std::lock_guard lock(mutex_);
    if (state_ == State::Publishing) return false;
    // The idle writer may have stepped down just now.
    if (state_ == State::Reading) continue;
    files = partial_;
    ++writes_under_way_;
  }
  std::string failure;
  try {
    files->store(chunks_->chunk(index), pieces);
  } catch (const std::exception& error) {
    failure = describe(error);
  }
  if (!failure.empty()) {
    const std::lock_guard role(role_mutex_);
    stop_writing(failure);
  }
  const std::lock_guard lock(mutex_);
  if (failure.empty() && partial_ == files) present_[index] = true;
  --writes_under_way_;
  last_write_ = Clock::now();
  return failure.empty();
}

uint64_t CachedShard::stored_bytes() {
  if (find_finished()) return counted_bytes_ = chunks_->file().cached_size();
  const auto files = entry_ ? PartialShard::open(entry_->folder(), *chunks_) : nullptr;
  const std::vector<bool> listed = files ? files->listed_chunks() : std::vector<bool>();
  uint64_t bytes = 0;
  for (size_t index = 0; index < listed.size(); ++index)
    if (listed[index]) bytes += chunks_->chunk_bytes(index);
  return counted_bytes_ = bytes;
}

// The disk works while the rest is computed, so that the file is finished sooner.
void CachedShard::flush_ahead(const PartialShard& files) try {
  files.flush();
} catch (const Error& error) {
  files.discard();
  const std::lock_guard role(role_mutex_);
  stop_writing(error.what());
}

bool CachedShard::publish_or_release(bool closing, unsigned threads) {
  // A copy is compared with its sources, which is not worth a download.
  if (finished() && (chunks_->file().computed() ||
                     std::ranges::none_of(chunks_->file().sources(), [](const SourceFile* source) {
                       return source->lazy_deadline().has_value();
                     })))
    check_finished(threads);
  // The disk decides: a process that was killed may have left every chunk but no finished file,
  // and a load that misses just before a store clears that chunk's bit in `present_`.
  const auto files = finished() ? nullptr : partial();
  if (files && is_speculative() && state() == State::Writing) flush_ahead(*files);
  const bool all_listed = files && all_present(files->listed_chunks());
  if (all_listed) claim();

  std::shared_ptr<PartialShard> full;
  {
    const std::lock_guard role(role_mutex_);
    {
      const std::lock_guard lock(mutex_);
      if (state_ != State::Writing) return false;
      if (writes_under_way_ > 0) return true;
      if (all_listed || all_present(present_)) full = partial_;
      if (!full && !closing && Clock::now() - last_write_ < kWriterIdleTime) return true;
      state_ = full ? State::Publishing : State::Reading;
    }
    if (!full) {
      stop_writing("");
      return false;
    }
  }

  std::vector<size_t> unsound;
  std::string failure;
  try {
    unsound = full->publish(threads);
    for (const size_t index : unsound) full->forget(chunks_->chunk(index));
  } catch (const std::exception& error) {
    failure = describe(error);
    full->discard();
  }
  if (!unsound.empty()) {
    logger().warn("{}: {} in the cache had been damaged, and will be computed again",
                  chunks_->file().path, count_of(unsound.size(), "chunk"));
  }
  find_finished();
  const std::lock_guard role(role_mutex_);
  stop_writing(failure);
  return false;
}

}  // namespace graftfs
