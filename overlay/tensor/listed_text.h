#pragma once

#include <functional>

#include "overlay/tensor/data.h"

namespace graftfs {

struct TextItems {
  size_t count;
  std::function<void(size_t item, std::string& out)> append;  // From any thread.
};

// A text with an item for each tensor, such as a header. Each read writes the items that it covers
// anew, so the text takes no memory. `list` is called at the first read.
DataPtr listed_text(const Data::Traits& traits, std::function<TextItems()> list);

}  // namespace graftfs
