#include "preload/memory.h"

#include <sys/syscall.h>

#include "preload/next.h"

namespace graftfs {
namespace {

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

}  // namespace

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

}  // namespace graftfs
