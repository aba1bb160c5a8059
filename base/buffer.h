#pragma once

#include <memory>

#include "base/bytes.h"

namespace graftfs {

// Bytes on the heap that, unlike a vector's, are not cleared first.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size)
      : data_(std::make_unique_for_overwrite<std::byte[]>(size)), size_(size) {}

  size_t size() const { return size_; }
  Bytes bytes() { return {data_.get(), size_}; }
  ConstBytes bytes() const { return {data_.get(), size_}; }

 private:
  std::unique_ptr<std::byte[]> data_;
  size_t size_ = 0;
};

}  // namespace graftfs
