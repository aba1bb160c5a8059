#pragma once
#pragma GCC system_header

// What the program takes from a newer glibc than the wheel's 2.17. scripts/wheel includes this at
// the top of every file, and gives the headers of a recent kernel.

#include <dirent.h>
#include <fcntl.h>
#include <linux/stat.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

// The kernel's own headers for these clash with glibc's.
#define AT_STATX_DONT_SYNC 0x4000
#define F_OFD_GETLK 36
#define F_OFD_SETLK 37
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#define MAP_FIXED_NOREPLACE 0x100000
#define MREMAP_DONTUNMAP 4
#define MS_NOSYMFOLLOW 256
#define RWF_NOWAIT 8

inline int statx(int folder, const char* path, int flags, unsigned mask, struct statx* status) {
  return static_cast<int>(::syscall(__NR_statx, folder, path, flags, mask, status));
}

inline ssize_t preadv2(int fd, const iovec* parts, int count, off_t offset, int flags) {
  return ::syscall(__NR_preadv2, fd, parts, count, offset, 0L, flags);
}

inline ssize_t copy_file_range(int in, off_t* from, int out, off_t* to, size_t length,
                               unsigned flags) {
  return ::syscall(__NR_copy_file_range, in, from, out, to, length, flags);
}

inline int getentropy(void* buffer, size_t length) {
  const long count = TEMP_FAILURE_RETRY(::syscall(__NR_getrandom, buffer, length, 0));
  return count == static_cast<long>(length) ? 0 : -1;
}

// It misses what another thread opens before the spawn, which O_CLOEXEC then closes.
inline int posix_spawn_file_actions_addclosefrom_np(posix_spawn_file_actions_t* actions,
                                                    int first) {
  DIR* const folder = ::opendir("/proc/self/fd");
  if (folder == nullptr) return errno;
  while (const dirent* entry = ::readdir(folder))
    if (const int fd = std::atoi(entry->d_name); entry->d_name[0] != '.' && fd >= first)
      ::posix_spawn_file_actions_addclose(actions, fd);
  return ::closedir(folder);
}
