#include "fs/batch/data_stream.h"

#include <algorithm>

#include "base/error.h"
#include "base/progress.h"
#include "fs/batch/batch.h"
#include "overlay/tensor/job.h"

namespace graftfs {
namespace {

constexpr uint64_t kStreamBudget = 128 * kMiB;
constexpr uint64_t kSegmentLength = 8 * kMiB;
constexpr uint64_t kMaxSegments = 1024;

uint64_t stream_block(const Data& data) {
  const uint64_t wanted = std::clamp(data.traits().grain, kMiB, kMaxUnitBytes);
  return round_up(wanted, DataStream::kLargestStep);
}

class ShareWork final : public Work {
 public:
  // The share lives until the batch has ended, and no lookup or deadline leaves a call running.
  explicit ShareWork(const StreamWork& share) : Work({&share, 0}), share_(share) {}

  Needs needs() const override {
    Needs all;
    share_.collect(all);
    return all;
  }

  Pieces compute() override {
    share_.run();
    return {};
  }

 private:
  const StreamWork& share_;
};

}  // namespace

DataStream::DataStream(const Data& data, uint64_t offset, uint64_t length)
    : data_(data),
      offset_(offset),
      end_(offset + length),
      buffer_(std::min(length, stream_block(data))) {}

ConstBytes DataStream::next(uint64_t step) {
  if (unread_.empty() && offset_ < end_) {
    const Bytes block = buffer_.bytes().first(std::min<uint64_t>(buffer_.size(), end_ - offset_));
    data_.read(offset_, block);
    offset_ += block.size();
    unread_ = block;
  }
  const ConstBytes piece = unread_.first(std::min<uint64_t>(step, unread_.size()));
  unread_ = unread_.subspan(piece.size());
  return piece;
}

uint64_t DataStream::memory_for(const Data& data) {
  return stream_block(data) * (data.traits().computed ? 3 : 1);
}

void run_stream_work(const std::string& label, const std::vector<StreamWork>& work,
                     Engine& engine) {
  uint64_t total = 0, memory = 1;
  for (const StreamWork& share : work) {
    total += share.bytes;
    memory = std::max(memory, share.memory);
  }
  Progress progress(label, total);
  run_batch(
      engine, work.size(),
      std::clamp<uint64_t>(kStreamBudget / memory, 1, 2 * engine.budget.threads),
      [&](size_t i) { return std::make_shared<ShareWork>(work[i]); },
      [&](size_t i, const WorkResult& result) {
        if (!result.error.empty()) fail("{}: {}", work[i].tensor, result.error);
        progress.advance(work[i].bytes);
      });
}

std::vector<ByteRange> stream_segments(uint64_t count) {
  const uint64_t length = ceil_div(count, kMaxSegments * kSegmentLength) * kSegmentLength;
  std::vector<ByteRange> segments;
  for (uint64_t offset = 0; offset < count; offset += length)
    segments.push_back({offset, std::min(length, count - offset)});
  return segments;
}

}  // namespace graftfs
