#pragma once

#include <cstddef>
#include <functional>

namespace graftfs {

// Calls `body(0)` to `body(count - 1)` on up to `threads` threads. After a failure no further
// call starts, and the error of the lowest index is thrown.
void parallel_for(size_t count, unsigned threads, const std::function<void(size_t)>& body);

}  // namespace graftfs
