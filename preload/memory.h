#pragma once

// The calls that change mappings, as they would be without this library.

#include <sys/mman.h>
#include <unistd.h>

#include "preload/overlays.h"

namespace graftfs {

void* next_mmap(void* address, size_t length, int protection, int flags, int fd, off_t offset);
int next_munmap(void* address, size_t length);
void* next_mremap(void* address, size_t length, size_t new_length, int flags, void* new_address);

inline size_t page_bytes() { return ::getpagesize(); }
inline size_t whole_pages(size_t bytes) { return (bytes + page_bytes() - 1) & -page_bytes(); }

inline Addresses addresses_of(const void* start, size_t length) {
  const auto first = reinterpret_cast<uintptr_t>(start);
  return {first, first + whole_pages(length)};
}

}  // namespace graftfs
