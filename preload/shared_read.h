#pragma once

#include <sys/uio.h>

#include <optional>
#include <span>

namespace graftfs {

// As an offset, the descriptor's own position, which the read then moves.
inline constexpr off_t kAtPosition = -1;

// Does a large read of a view's file past the mount's page cache, with the result and errno of
// preadv2. Null if it is any other read, which the caller then passes on.
std::optional<ssize_t> read_shared(int fd, std::span<const iovec> parts, off_t offset);

// As it would be without this library.
ssize_t next_pread(int fd, void* buffer, size_t length, off_t offset);

}  // namespace graftfs
