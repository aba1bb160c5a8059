// munmap and mremap, for mappings that are made of several files' pages.

#include <cstdarg>

#include "preload/memory.h"
#include "preload/next.h"

namespace graftfs {
namespace {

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
