#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "base/buffer.h"
#include "fs/engine/engine.h"

namespace graftfs {

// Reads a range of data in order, through a buffer large enough to waste little work.
class DataStream {
 public:
  // Every step but the last must be one power of two, up to this.
  static constexpr uint64_t kLargestStep = 256 * kKiB;

  DataStream(const Data& data, uint64_t offset, uint64_t length);
  // Valid until the next call. Short only at the end of the range.
  ConstBytes next(uint64_t step);

  // About the most memory that a stream of `data` takes, with the computing behind it.
  static uint64_t memory_for(const Data& data);

 private:
  const Data& data_;
  uint64_t offset_, end_;
  Buffer buffer_;
  ConstBytes unread_;
};

// A share of the work of a comparison.
struct StreamWork {
  std::string_view tensor;  // For errors.
  uint64_t bytes, memory;
  std::function<void(Needs&)> collect;  // Adds what `run` will read.
  std::function<void()> run;
};

// Runs all of it under a progress bar, as much at once as fits in memory.
void run_stream_work(const std::string& label, const std::vector<StreamWork>& work, Engine& engine);

// Cuts `count` bytes or elements into runs for threads to share. They depend on nothing else.
std::vector<ByteRange> stream_segments(uint64_t count);

}  // namespace graftfs
