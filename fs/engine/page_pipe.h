#pragma once

#include "base/file.h"

namespace graftfs {

// Puts a range of `file` into this thread's pipe, as references to its cached pages. Returns the
// end to read, which holds exactly that range until the next call, or null.
const File* pipe_pages(const File& file, uint64_t offset, uint64_t length);

}  // namespace graftfs
