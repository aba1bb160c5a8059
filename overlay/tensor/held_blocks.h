#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "base/buffer.h"

namespace graftfs {

// Numbered blocks of computed bytes that are read in many parts. Each is made once, by all the
// threads that need it together, and stays in memory until it is spent or its budget is full.
//
// Thread-safe. A thread waits only for shares that others are making, and those need only blocks of
// earlier steps, so no wait is circular.
class HeldBlocks {
 public:
  // Each kind has one budget for the whole process.
  enum class Kind : uint8_t { Bands, PermuteInputs };
  // Fills its own bytes of the block.
  using MakeShare = std::function<void(size_t share, Bytes block)>;

  explicit HeldBlocks(Kind kind) : kind_(kind) {}
  ~HeldBlocks();

  std::shared_ptr<const Buffer> get(uint64_t number, uint64_t size, size_t shares,
                                    const MakeShare& make);
  // The block is let go once as many bytes have been spent as it has.
  void spend(uint64_t number, uint64_t bytes);

  struct Block;

 private:
  void forget(uint64_t number, const std::shared_ptr<Block>& block);

  const Kind kind_;
  std::mutex mutex_;  // Only for `blocks_`.
  std::map<uint64_t, std::weak_ptr<Block>> blocks_;
};

}  // namespace graftfs
