#include "overlay/tensor/held_blocks.h"

#include <atomic>
#include <condition_variable>
#include <optional>

#include "base/budget.h"
#include "base/lru.h"

namespace graftfs {

struct HeldBlocks::Block {
  explicit Block(uint64_t size) : buffer(size) {}

  Buffer buffer;
  std::atomic<size_t> started_shares = 0;
  std::atomic<uint64_t> spent_bytes = 0;

  std::mutex mutex;
  std::condition_variable ended;
  size_t made_shares = 0;
  std::optional<std::string> failure;
};

namespace {

// It owns the blocks that are made. Those that are still being made belong to their makers.
Lru<const void*, HeldBlocks::Block>& made_blocks(HeldBlocks::Kind kind) {
  using Blocks = Lru<const void*, HeldBlocks::Block>;
  static Blocks &bands = *new Blocks(Budget::own().band_bytes),
                &inputs = *new Blocks(Budget::own().permute_input_bytes);
  return kind == HeldBlocks::Kind::Bands ? bands : inputs;
}

}  // namespace

HeldBlocks::~HeldBlocks() {
  for (const auto& [number, held] : blocks_)
    if (const auto block = held.lock()) made_blocks(kind_).erase(block.get());
}

std::shared_ptr<const Buffer> HeldBlocks::get(uint64_t number, uint64_t size, size_t shares,
                                              const MakeShare& make) {
  std::shared_ptr<Block> block;
  {
    const std::lock_guard lock(mutex_);
    if (!(block = blocks_[number].lock())) blocks_[number] = block = std::make_shared<Block>(size);
  }
  for (size_t share = 0; (share = block->started_shares++) < shares;) {
    std::optional<std::string> failure;
    try {
      make(share, block->buffer.bytes());
    } catch (const std::exception& error) {
      failure = error.what();
      block->started_shares = shares;
      forget(number, block);
    }
    const std::lock_guard lock(block->mutex);
    if (failure) block->failure = failure;
    if (!failure && ++block->made_shares == shares)
      made_blocks(kind_).insert(block.get(), block, size);
    block->ended.notify_all();
  }
  std::unique_lock lock(block->mutex);
  block->ended.wait(lock, [&] { return block->made_shares == shares || block->failure; });
  if (block->failure) throw Error(*block->failure);
  made_blocks(kind_).find(block.get());
  return {block, &block->buffer};
}

void HeldBlocks::spend(uint64_t number, uint64_t bytes) {
  std::unique_lock lock(mutex_);
  const auto found = blocks_.find(number);
  const std::shared_ptr<Block> block = found == blocks_.end() ? nullptr : found->second.lock();
  lock.unlock();
  if (block && (block->spent_bytes += bytes) >= block->buffer.size()) forget(number, block);
}

void HeldBlocks::forget(uint64_t number, const std::shared_ptr<Block>& block) {
  made_blocks(kind_).erase(block.get());
  const std::lock_guard lock(mutex_);
  if (const auto found = blocks_.find(number);
      found != blocks_.end() && found->second.lock() == block)
    blocks_.erase(found);
}

}  // namespace graftfs
