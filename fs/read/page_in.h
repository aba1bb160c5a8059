#pragma once

#include "overlay/tensor/data.h"

namespace graftfs {

// Brings spans of local sources into the page cache, and waits for them. It is only advice, so
// errors are left for the real read to find.
void page_in(const std::vector<SourceSpan>& spans);

}  // namespace graftfs
