// mmap: once a view's file is mapped, the runs that lie in other files are mapped over it.

#include <algorithm>

#include "preload/memory.h"
#include "preload/next.h"
#include "preload/view_file.h"

namespace graftfs {
namespace {

// A shorter run is read through the mount in about the time that it takes to map it.
constexpr uint64_t kLeastMappedRun = 128 << 10;
constexpr uint64_t kHugePageBytes = 2 << 20;
constexpr int kPlacingFlags = MAP_FIXED | MAP_FIXED_NOREPLACE;
constexpr int kKnownFlags =
    MAP_SHARED | MAP_PRIVATE | MAP_NORESERVE | MAP_POPULATE | MAP_DENYWRITE | kPlacingFlags;

struct Mapping {
  char* at(uint64_t file_offset) const { return address + (file_offset - offset); }

  char* address;
  uint64_t offset, end;  // In the view's file.
  int protection, flags;
};

// The kernel maps a file's huge pages whole only where addresses and offsets agree modulo their
// size.
void* map_in_step(const Mapping& wanted, int fd, const SharedRun& run) {
  const size_t length = wanted.end - wanted.offset;
  const auto map_at = [&](void* address, int more_flags) {
    return next_mmap(address, length, wanted.protection, wanted.flags | more_flags, fd,
                     static_cast<off_t>(wanted.offset));
  };
  if (wanted.address != nullptr || (wanted.flags & kPlacingFlags) != 0 || length < kHugePageBytes)
    return map_at(wanted.address, 0);
  auto* const room =
      static_cast<char*>(next_mmap(nullptr, length + kHugePageBytes, PROT_NONE,
                                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (room == MAP_FAILED) return map_at(nullptr, 0);
  const size_t lead =
      (run.file_offset - run.offset + wanted.offset - reinterpret_cast<uintptr_t>(room)) %
      kHugePageBytes;
  if (map_at(room + lead, MAP_FIXED) == MAP_FAILED) {
    next_munmap(room, length + kHugePageBytes);
    return map_at(nullptr, 0);
  }
  if (lead > 0) next_munmap(room, lead);
  next_munmap(room + lead + length, kHugePageBytes - lead);
  return room + lead;
}

// Mapped elsewhere and then moved, since a MAP_FIXED that fails may leave a hole. Returns 0, or why
// the mapping is as it was.
int overlay(const Mapping& mapping, const SharedRun& run, uint64_t start, uint64_t end) {
  const RunFile file(run);
  if (!file) return errno;
  const size_t length = end - start;
  void* const pages =
      next_mmap(nullptr, length, mapping.protection, mapping.flags & ~kPlacingFlags, file.fd(),
                static_cast<off_t>(run.file_offset + start - run.offset));
  if (pages == MAP_FAILED) return errno;
  const Addresses range = addresses_of(mapping.at(start), length);
  if (add_overlay(range) && next_mremap(pages, length, length, MREMAP_MAYMOVE | MREMAP_FIXED,
                                        mapping.at(start)) != MAP_FAILED)
    return 0;
  forget_overlays(range);
  next_munmap(pages, length);
  return ENOMEM;
}

// A fault in a header or an edge would read megabytes around it into the mount's own page cache.
void read_only_this(const Mapping& mapping, uint64_t start, uint64_t end) {
  if (start >= end || end - start > kHugePageBytes) return;
  for (const int advice : {MADV_RANDOM, MADV_WILLNEED})
    ::madvise(mapping.at(start), end - start, advice);
}

// The first page always stays the mount's. It keeps the file open, so that a reload sees the
// reader.
void overlay_runs(const Mapping& mapping, const OpenViewFile& file, SharedRun run) {
  const uint64_t last = std::min(mapping.end, file.size);
  uint64_t mapped = 0, covered = mapping.offset;
  while (run.length > 0) {
    const uint64_t start = whole_pages(std::max(run.offset, mapping.offset + 1));
    const uint64_t end = std::min(run.offset + run.length, mapping.end) & -page_bytes();
    if (start < end) {
      if (const int error = overlay(mapping, run, start, end); error != 0) {
        file.report_refusal(run, error);
        if (error == ENOMEM) break;
      } else {
        read_only_this(mapping, covered, start);
        mapped += end - start;
        covered = end;
      }
    }
    if (run.offset + run.length >= last) break;
    run = file.find_run({run.offset + run.length, last, page_bytes(), kLeastMappedRun});
  }
  if (mapped == 0) return;
  read_only_this(mapping, covered, mapping.end);
  file.report(mapped, 0);
}

// Null if the mapping is none of our business.
std::optional<void*> map_shared(void* address, size_t length, int protection, int flags, int fd,
                                off_t offset) {
  if (fd < 0 || length < kLeastMappedRun || length > PTRDIFF_MAX || offset < 0 ||
      offset % page_bytes() != 0 || (flags & ~kKnownFlags) != 0 ||
      (protection & ~(PROT_READ | PROT_WRITE)) != 0)
    return std::nullopt;
  const auto file = OpenViewFile::of(fd);
  if (!file) return std::nullopt;
  const NoCancellation whole;
  Mapping mapping{static_cast<char*>(address), static_cast<uint64_t>(offset),
                  offset + whole_pages(length), protection, flags & ~MAP_POPULATE};
  const SharedRun run =
      file->find_run({mapping.offset, mapping.end, page_bytes(), kLeastMappedRun});
  if (run.length == 0) return std::nullopt;

  mapping.address = static_cast<char*>(map_in_step(mapping, fd, run));
  if (mapping.address == MAP_FAILED) return std::nullopt;
  forget_overlays(addresses_of(mapping.address, length));
  overlay_runs(mapping, *file, run);
  if ((flags & MAP_POPULATE) != 0) {
    const bool copies = (protection & PROT_WRITE) != 0;
    ::madvise(mapping.address, length, copies ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
  }
  return mapping.address;
}

}  // namespace

GRAFTFS_REPLACES void* mmap(void* address, size_t length, int protection, int flags, int fd,
                            off_t offset) noexcept {
  if (const auto shared =
          keeping_errno([&] { return map_shared(address, length, protection, flags, fd, offset); }))
    return *shared;
  void* const mapped = next_mmap(address, length, protection, flags, fd, offset);
  if (mapped != MAP_FAILED) forget_overlays(addresses_of(mapped, length));
  return mapped;
}

GRAFTFS_REPLACES void* mmap64(void* address, size_t length, int protection, int flags, int fd,
                              off64_t offset) noexcept {
  return mmap(address, length, protection, flags, fd, offset);
}

}  // namespace graftfs
