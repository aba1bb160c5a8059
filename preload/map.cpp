// mmap, munmap and mremap. Once a view's file is mapped, the runs that lie in other files are
// mapped over it.
//
// The library records where it has mapped other files' pages, since `mremap` would show the wrong
// file if it grew such an overlay. Their number is limited, to stay far below vm.max_map_count.
// The functions on overlays are thread-safe and lock-free.

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdarg>
#include <cstdint>

#include "preload/next.h"
#include "preload/view_file.h"

namespace graftfs {
namespace {

// A range of whole pages.
struct Addresses {
  uintptr_t start, end;
};

// A slot is one word, so that it changes at once: the first page and then the count, or 0.
constexpr unsigned kPageBits = 12, kCountBits = 28;
constinit std::array<std::atomic<uint64_t>, 4096> overlay_slots{};
constinit std::atomic<size_t> used_slots = 0;  // No later one has ever been filled.

uint64_t packed(Addresses range) {
  if (range.start >= range.end) return 0;
  return range.start >> kPageBits << kCountBits | (range.end - range.start) >> kPageBits;
}

Addresses unpacked(uint64_t slot) {
  const uintptr_t start = slot >> kCountBits << kPageBits;
  return {start, start + (slot % (uint64_t{1} << kCountBits) << kPageBits)};
}

Addresses overlap(Addresses one, Addresses other) {
  return {std::max(one.start, other.start), std::min(one.end, other.end)};
}

// False if there is no room for it.
bool add_overlay(Addresses range) {
  const uint64_t slot = packed(range);
  if (unpacked(slot).start != range.start || unpacked(slot).end != range.end) return false;
  for (size_t index = 0; index < overlay_slots.size(); ++index) {
    if (uint64_t free = 0; !overlay_slots[index].compare_exchange_strong(free, slot)) continue;
    for (size_t used = used_slots; used <= index;)
      used_slots.compare_exchange_weak(used, index + 1);
    return true;
  }
  return false;
}

// Takes `range` out of every overlay, and gives each part that was taken to `take`.
void cut_out(Addresses range, const auto& take) {
  for (size_t index = 0; index < used_slots; ++index) {
    for (uint64_t slot = overlay_slots[index]; packed(overlap(unpacked(slot), range)) != 0;) {
      const Addresses whole = unpacked(slot), cut = overlap(whole, range);
      const uint64_t before = packed({whole.start, cut.start}),
                     after = packed({cut.end, whole.end});
      // Without room for both ends the middle stays listed, which only makes mremap more careful.
      const bool splits = before != 0 && after != 0;
      if ((splits && !add_overlay(unpacked(after))) ||
          overlay_slots[index].compare_exchange_strong(slot, before != 0 ? before : after)) {
        take(cut);
        break;
      }
    }
  }
}

bool has_overlay(Addresses range) {
  return std::any_of(overlay_slots.begin(), overlay_slots.begin() + used_slots,
                     [&](uint64_t slot) { return packed(overlap(unpacked(slot), range)) != 0; });
}

// Call it while the range is still mapped, since another thread may be given it next.
void forget_overlays(Addresses range) {
  cut_out(range, [](Addresses /*cut*/) {});
}

// The overlays in `range` now lie `distance` further on, modulo the address space.
void move_overlays(Addresses range, uintptr_t distance) {
  cut_out(range, [&](Addresses cut) { add_overlay({cut.start + distance, cut.end + distance}); });
}

constinit Next<void*(void*, size_t, int, int, int, off_t)> libc_mmap("mmap");
constinit Next<int(void*, size_t)> libc_munmap("munmap");
constinit Next<void*(void*, size_t, size_t, int, ...)> libc_mremap("mremap");

// An allocator maps memory before this runs, and even from within dlsym. It then gets the kernel.
[[gnu::constructor]] void find_memory_calls() {
  libc_mmap.find();
  libc_munmap.find();
  libc_mremap.find();
}

void* as_address(long result) {
  return reinterpret_cast<void*>(result);  // NOLINT(performance-no-int-to-ptr)
}

// The calls that change mappings, as they would be without this library.
void* next_mmap(void* address, size_t length, int protection, int flags, int fd, off_t offset) {
  if (auto* call = libc_mmap.found()) return call(address, length, protection, flags, fd, offset);
  return as_address(::syscall(SYS_mmap, address, length, protection, flags, fd, offset));
}

int next_munmap(void* address, size_t length) {
  if (auto* call = libc_munmap.found()) return call(address, length);
  return static_cast<int>(::syscall(SYS_munmap, address, length));
}

void* next_mremap(void* address, size_t length, size_t new_length, int flags, void* new_address) {
  if (auto* call = libc_mremap.found())
    return call(address, length, new_length, flags, new_address);
  return as_address(::syscall(SYS_mremap, address, length, new_length, flags, new_address));
}

size_t page_bytes() { return ::getpagesize(); }
size_t whole_pages(size_t bytes) { return (bytes + page_bytes() - 1) & -page_bytes(); }

Addresses addresses_of(const void* start, size_t length) {
  const auto first = reinterpret_cast<uintptr_t>(start);
  return {first, first + whole_pages(length)};
}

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

// The pages are mapped elsewhere and then moved, since a MAP_FIXED that fails may leave a hole.
// Returns 0, or why the mapping is as it was.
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

void* refuse_remap(int error) {
  errno = error;
  return MAP_FAILED;
}

// Many kernels move only what lies within one of their mappings, so halves are tried in turn.
bool move_pages(char* from, size_t length, char* to) {
  if (next_mremap(from, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, to) != MAP_FAILED)
    return true;
  const size_t half = length / 2 & -page_bytes();
  return errno == EFAULT && half > 0 && move_pages(from, half, to) &&
         move_pages(from + half, length - half, to + half);
}

// The first page is the mount's, so growing it gives the whole new mapping. The old pages then move
// over that, with whatever was written to them. Without such a page there is no way to the file.
void* remap_overlaid(char* old, size_t length, size_t new_length, int flags, void* new_address) {
  const size_t page = page_bytes();
  if (new_length > 0 && new_length <= length && (flags & ~MREMAP_MAYMOVE) == 0)
    return new_length == length || munmap(old + new_length, length - new_length) == 0 ? old
                                                                                      : MAP_FAILED;
  if ((flags & MREMAP_MAYMOVE) == 0)
    return refuse_remap(flags == 0 && new_length > 0 ? ENOMEM : EINVAL);
  if (has_overlay(addresses_of(old, page)) || (flags & MREMAP_DONTUNMAP) != 0)
    return refuse_remap(EFAULT);
  auto* const target = static_cast<char*>(new_address);
  if ((flags & MREMAP_FIXED) != 0 && target < old + length && old < target + new_length)
    return refuse_remap(EINVAL);

  auto* const moved = static_cast<char*>(next_mremap(old, page, new_length, flags, new_address));
  if (moved == MAP_FAILED) return MAP_FAILED;
  ::madvise(moved, new_length, MADV_NORMAL);  // The first page had no use for readahead.
  const size_t kept = length < new_length ? length : new_length;
  forget_overlays(addresses_of(moved, new_length));
  move_overlays(addresses_of(old, kept), moved - old);
  if (kept > page && !move_pages(old + page, kept - page, moved + page)) return MAP_FAILED;
  if (kept < length) munmap(old + kept, length - kept);
  return moved;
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

GRAFTFS_REPLACES int munmap(void* address, size_t length) noexcept {
  const Addresses range = addresses_of(address, length);
  if (range.start % page_bytes() == 0) forget_overlays(range);
  return next_munmap(address, length);
}

GRAFTFS_REPLACES void* mremap(void* address, size_t length, size_t new_length, int flags,
                              ...) noexcept {
  va_list rest;
  va_start(rest, flags);
  void* const new_address =
      (flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) != 0 ? va_arg(rest, void*) : nullptr;
  va_end(rest);
  // A length of 0 asks for a second mapping of the same pages.
  const Addresses range = addresses_of(address, length == 0 ? 1 : length);
  if (range.start % page_bytes() == 0 && has_overlay(range)) {
    if (length == 0) return refuse_remap(EINVAL);
    return remap_overlaid(static_cast<char*>(address), whole_pages(length), whole_pages(new_length),
                          flags, new_address);
  }
  void* const mapped = next_mremap(address, length, new_length, flags, new_address);
  if (mapped != MAP_FAILED) forget_overlays(addresses_of(mapped, new_length));
  return mapped;
}

}  // namespace graftfs
