#include "fs/engine/materialize.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <spdlog/spdlog.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/parallel.h"
#include "fs/engine/write_queue.h"

namespace graftfs {
namespace {

constexpr uint64_t kCloneBlockBytes = 4096;

// Bytes of a copy file that are handled as one.
struct CopyRun {
  uint64_t offset, length;
  // Set if they are whole blocks that lie at the same place within blocks of a local source.
  const SourceFile* source = nullptr;
  uint64_t source_offset = 0;
};

std::vector<CopyRun> plan_runs(const ViewFile& file, uint64_t longest) {
  std::vector<CopyRun> spans;  // Neighbours in a source are merged.
  for (const Extent& extent : file.extents) {
    const auto span = extent.data->as_span();
    if (!span || span->file->local() == nullptr ||
        (span->offset - extent.offset) % kCloneBlockBytes != 0) {
      continue;
    }
    CopyRun* last = spans.empty() ? nullptr : &spans.back();
    if (last != nullptr && last->source == span->file &&
        last->offset + last->length == extent.offset &&
        last->source_offset + last->length == span->offset) {
      last->length += span->length;
    } else {
      spans.push_back({extent.offset, span->length, span->file, span->offset});
    }
  }
  std::vector<CopyRun> runs;
  uint64_t cursor = 0;
  const auto advance_to = [&](uint64_t end, const CopyRun& span) {
    for (; cursor < end; cursor += runs.back().length) {
      runs.push_back({cursor, std::min(longest, end - cursor), span.source,
                      span.source_offset + cursor - span.offset});
    }
  };
  for (const CopyRun& span : spans) {
    const uint64_t first = ceil_div(span.offset, kCloneBlockBytes) * kCloneBlockBytes;
    const uint64_t last = (span.offset + span.length) / kCloneBlockBytes * kCloneBlockBytes;
    if (first >= last) continue;
    advance_to(first, {});
    advance_to(last, span);
  }
  advance_to(file.size, {});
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

// So that the final sync has little left to wait for.
void start_writeback(const File& out, uint64_t offset, uint64_t length) {
  if (length == 0) return;
  ::sync_file_range(out.fd(), static_cast<off_t>(offset), static_cast<off_t>(length),
                    SYNC_FILE_RANGE_WRITE);
}

void finish_in_cache(CacheEntry& entry, uint64_t size,
                     const std::function<void(const File&)>& fill) {
  // A file of its own, since no checksum would show that another writer had truncated it.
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

bool can_share_blocks(const Path& place) {
  struct statfs facts {};
  return ::statfs(place.c_str(), &facts) == 0 &&
         (facts.f_type == XFS_SUPER_MAGIC || facts.f_type == BTRFS_SUPER_MAGIC);
}

// Makes it ready, from the cache if it is there, and keeps it in the cache.
void settle_reduction(const Reduction& reduction, CachedShard& shard) {
  if (!reduction.ready()) shard.restore_reduction(reduction);
  if (reduction.ready()) return;
  reduction.value();
  shard.store_reduction(reduction);
}

}  // namespace

void compute_missing(CachedShard& shard, unsigned threads,
                     const std::function<void(size_t, const std::vector<Piece>&)>& take) {
  // Small enough that what a reduction has read is still in the page cache for its chunks.
  constexpr size_t kBatchChunks = 512;
  const ChunkMap& chunks = shard.chunks();
  for (size_t first = 0; first < chunks.chunk_count(); first += kBatchChunks) {
    std::vector<size_t> missing;
    std::vector<std::pair<const Reduction*, size_t>> reductions;
    std::set<const Reduction*> seen;
    for (size_t index = first; index < std::min(first + kBatchChunks, chunks.chunk_count());
         ++index) {
      if (shard.has(index)) continue;
      missing.push_back(index);
      for (const Reduction* reduction : chunks.needs(index).reductions)
        if (seen.insert(reduction).second) reductions.emplace_back(reduction, index);
    }
    parallel_for(reductions.size(), threads, [&](size_t i) {
      try {
        settle_reduction(*reductions[i].first, shard);
      } catch (const Error& error) {
        throw Error(chunks.describe(reductions[i].second, error.what()));
      }
    });
    WriteQueue writes;
    parallel_for(missing.size(), threads, [&](size_t i) {
      const size_t index = missing[i];
      writes.submit(chunks.chunk_bytes(index),
                    [&take, index, pieces = chunks.compute(index)] { take(index, pieces); });
    });
  }
}

void write_whole(const ViewFilePtr& file, const File& out, unsigned threads,
                 const Advance& advance) {
  out.resize(file->size);
  // Writes into blocks that are there already hold the inode's lock for less time.
  if (!can_share_blocks(out.path())) ::fallocate(out.fd(), 0, 0, static_cast<off_t>(file->size));
  if (!file->computed()) {
    const std::vector<CopyRun> runs = plan_runs(*file, 16 * kMiB);
    parallel_for(runs.size(), threads, [&](size_t i) {
      copy_run(*file, runs[i], out);
      start_writeback(out, runs[i].offset, runs[i].length);
      advance(runs[i].length);
    });
    return;
  }
  copy_run(*file, {0, file->data_start}, out);
  advance(file->data_start);
  CachedShard uncached(nullptr, file, "");
  const ChunkMap& chunks = uncached.chunks();
  compute_missing(uncached, threads, [&](size_t index, const std::vector<Piece>& pieces) {
    const ChunkMap::Chunk chunk = chunks.chunk(index);
    for (size_t slot = 0; slot < pieces.size(); ++slot)
      out.write(chunks.piece_range(chunk, slot).offset, pieces[slot]->bytes());
    constexpr size_t kWritebackChunks = 64;
    if (index % kWritebackChunks == 0) start_writeback(out, 0, chunks.piece_range(chunk, 0).offset);
    advance(chunks.chunk_bytes(index));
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
    spdlog::debug("{}", error.what());
    std::error_code ignored;
    std::filesystem::remove_all(entry->folder(), ignored);
  }
}

void copy_into_cache(CacheEntry& entry, const ViewFilePtr& file, unsigned threads,
                     const Advance& advance) {
  finish_in_cache(entry, file->size,
                  [&](const File& out) { write_whole(file, out, threads, advance); });
}

}  // namespace graftfs
