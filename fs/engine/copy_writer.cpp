#include "fs/engine/copy_writer.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/parallel.h"

namespace graftfs {
namespace {

constexpr uint64_t kCloneBlockBytes = 4096;

// Copied bytes of a file that are handled as one.
struct CopyRun {
  uint64_t offset, length;
  // Set if they are whole blocks that lie at the same place within blocks of a local source.
  const SourceFile* source = nullptr;
  uint64_t source_offset = 0;
};

std::vector<CopyRun> plan_runs(const ViewFile& file, uint64_t longest) {
  std::vector<CopyRun> runs;
  for (const ByteRange& range : file.copied_ranges({0, file.size})) {
    uint64_t cursor = range.offset;
    const auto advance_to = [&](uint64_t end, const SourceRun& run) {
      for (; cursor < end; cursor += runs.back().length)
        runs.push_back({cursor, std::min(longest, end - cursor), run.span.file,
                        run.span.offset + cursor - run.offset});
    };
    for (const SourceRun& run : file.source_runs(range)) {
      const uint64_t first = round_up(run.offset, kCloneBlockBytes);
      const uint64_t last = (run.offset + run.span.length) / kCloneBlockBytes * kCloneBlockBytes;
      if (first >= last || run.span.file->local() == nullptr ||
          (run.span.offset - run.offset) % kCloneBlockBytes != 0)
        continue;
      advance_to(first, {});
      advance_to(last, run);
    }
    advance_to(end_of(range), {});
  }
  return runs;
}

bool clone_run(const CopyRun& run, const File& out) {
  const file_clone_range range{run.source->local()->fd(), run.source_offset, run.length,
                               run.offset};
  if (::ioctl(out.fd(), FICLONERANGE, &range) != 0) return false;
  run.source->check_unchanged();
  return true;
}

void copy_run(const ViewFile& file, const CopyRun& run, const File& out) {
  uint64_t done = 0;
  if (run.source != nullptr) {
    auto from = static_cast<off_t>(run.source_offset), to = static_cast<off_t>(run.offset);
    // Between file systems this fails, and the loop below does the work.
    done = std::max<ssize_t>(
        0, ::copy_file_range(run.source->local()->fd(), &from, out.fd(), &to, run.length, 0));
    run.source->check_unchanged();
  }
  Buffer buffer(std::min(run.length - done, kMiB));
  for (; done < run.length; done += buffer.size()) {
    const Bytes bytes = buffer.bytes().first(std::min(buffer.size(), run.length - done));
    file.read(run.offset + done, bytes);
    out.write(run.offset + done, bytes);
  }
}

bool lies_on(const Path& place, std::initializer_list<int64_t> file_systems) {
  struct statfs facts {};
  return ::statfs(place.c_str(), &facts) == 0 && std::ranges::count(file_systems, facts.f_type) > 0;
}

bool can_share_blocks(const Path& place) {
  return lies_on(place, {XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC});
}

}  // namespace

void start_writeback(const File& out, uint64_t offset, uint64_t length) {
  if (length == 0) return;
  ::sync_file_range(out.fd(), static_cast<off_t>(offset), static_cast<off_t>(length),
                    SYNC_FILE_RANGE_WRITE);
}

void finish_in_cache(CacheEntry& entry, uint64_t size,
                     const std::function<void(const File&)>& fill) {
  // The file is made anew, since no checksum would show that another writer had truncated it.
  ::unlink((entry.folder() / "part").c_str());
  const File part(entry.folder() / "part", O_RDWR | O_CREAT | O_EXCL);
  try {
    part.resize(size);
    fill(part);
    FinishedShard::seal(part);
    FinishedShard::publish(part, entry.folder(), size);
  } catch (...) {
    ::unlink(part.path().c_str());
    throw;
  }
}

void write_copies(const ViewFile& file, const File& out, unsigned threads, const Advance& advance) {
  out.resize(file.size);
  // Writes into allocated blocks hold the inode's lock for less time. On tmpfs, though, allocating
  // is half the work, and nothing would be computed meanwhile.
  if (!can_share_blocks(out.path()) && !lies_on(out.path(), {TMPFS_MAGIC}) &&
      ::fallocate(out.fd(), 0, 0, static_cast<off_t>(file.size)) != 0 && errno == ENOSPC)
    fail_errno(out.path(), "write");
  const std::vector<CopyRun> runs = plan_runs(file, 16 * kMiB);
  parallel_for(runs.size(), threads, [&](size_t i) {
    copy_run(file, runs[i], out);
    start_writeback(out, runs[i].offset, runs[i].length);
    advance(runs[i].length);
  });
}

void clone_into_cache(Cache& cache, CachedShard& shard, std::string_view label) {
  const ViewFile& file = shard.chunks().file();
  if (!can_share_blocks(cache.root()) || !shard.may_add()) return;
  const std::vector<CopyRun> runs = plan_runs(file, file.size);
  uint64_t copied = 0;
  for (const CopyRun& run : runs) copied += run.source == nullptr ? run.length : 0;
  // An open waits for this, and a copy must not take disk.
  if (copied > std::min(64 * kMiB, file.data_start + file.size / 50)) return;
  const auto entry = cache.entry(shard.key(), kCloneKind, label);
  if (!entry || !entry->try_lock() || !entry->reserve(copied)) return;
  try {
    finish_in_cache(*entry, file.size, [&](const File& out) {
      for (const CopyRun& run : runs)
        if (run.source != nullptr && !clone_run(run, out)) fail_errno(out.path(), "clone into");
      for (const CopyRun& run : runs)
        if (run.source == nullptr) copy_run(file, run, out);
    });
  } catch (const Error& error) {
    logger().debug("{}", error.what());
    std::error_code ignored;
    std::filesystem::remove_all(entry->folder(), ignored);
  }
}

}  // namespace graftfs
