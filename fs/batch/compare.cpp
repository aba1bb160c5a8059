#include "fs/batch/compare.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <string_view>

#include "base/buffer.h"
#include "base/error.h"
#include "codec/arithmetic.h"
#include "fs/batch/batch.h"
#include "overlay/model/quant/forms.h"
#include "overlay/tensor/job.h"

namespace graftfs {
namespace {

constexpr uint64_t kSegmentLength = 8 * kMiB;
constexpr uint64_t kMaxSegments = 1024;

// Reads a range of data in order, through a buffer large enough to waste little work.
class DataStream {
 public:
  // Every step but the last must be one power of two, up to this.
  static constexpr uint64_t kLargestStep = 256 * kKiB;

  DataStream(const Data& data, uint64_t offset, uint64_t length)
      : data_(data),
        offset_(offset),
        end_(offset + length),
        buffer_(std::min(length, stream_block(data))) {}

  // Valid until the next call. Short only at the end of the range.
  ConstBytes next(uint64_t step) {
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

  // About the most memory that a stream of `data` takes, with the computing behind it.
  static uint64_t memory_for(const Data& data) {
    return stream_block(data) * (data.traits().computed ? 3 : 1);
  }

 private:
  static uint64_t stream_block(const Data& data) {
    const uint64_t wanted = std::clamp(data.traits().grain, kMiB, kMaxUnitBytes);
    return round_up(wanted, kLargestStep);
  }

  const Data& data_;
  uint64_t offset_, end_;
  Buffer buffer_;
  ConstBytes unread_;
};

// Cuts `count` bytes or elements into runs for threads to share. The cuts depend only on `count`.
std::vector<ByteRange> stream_segments(uint64_t count) {
  const uint64_t length = ceil_div(count, kMaxSegments * kSegmentLength) * kSegmentLength;
  std::vector<ByteRange> segments;
  for (uint64_t offset = 0; offset < count; offset += length)
    segments.push_back({offset, std::min(length, count - offset)});
  return segments;
}

std::vector<const Data*> stored_data(const Tensor& tensor) {
  if (tensor.quantized() == nullptr) return {tensor.data().get()};
  std::vector<const Data*> data;
  for (const QuantizedPart& part : sorted_parts(tensor)) data.push_back(part.tensor.data().get());
  return data;
}

void compare_range(const Data& before, const Data& after, ByteRange range,
                   std::atomic<bool>& differs) {
  DataStream one(before, range.offset, range.length), other(after, range.offset, range.length);
  while (!differs) {
    const ConstBytes left = one.next(DataStream::kLargestStep);
    if (left.empty()) return;
    if (std::memcmp(left.data(), other.next(left.size()).data(), left.size()) != 0) differs = true;
  }
}

Digest content_digest(const Tensor& tensor, uint64_t limit) {
  Hasher hasher;
  for (const Data* data : stored_data(tensor)) {
    DataStream stream(*data, 0, std::min(limit, data->size()));
    for (ConstBytes piece; !(piece = stream.next(DataStream::kLargestStep)).empty();)
      hasher.update(piece);
  }
  return hasher.finish();
}

constexpr size_t kValuesAtOnce = 2048;

using ValueBatch = std::array<double, kValuesAtOnce>;

// Complex numbers and the dtypes narrower than a byte have no values to compare.
bool has_real_values(const Tensor& tensor) {
  if (tensor.quantized() != nullptr || is_block_type(tensor.dtype())) return can_decode(tensor);
  return tensor.dtype() != Dtype::C64 && dtype_bits(tensor.dtype()) >= 8;
}

template <typename Element>
void load_as(ConstBytes bytes, ValueBatch& values) {
  for (size_t i = 0; i < bytes.size() / sizeof(Element); ++i) {
    Element element;
    std::memcpy(&element, bytes.data() + i * sizeof(Element), sizeof(Element));
    values[i] = static_cast<double>(element);
  }
}

void load_values(Dtype dtype, ConstBytes bytes, ValueBatch& values) {
  static const std::map<Dtype, void (*)(ConstBytes, ValueBatch&)> loads{
      {Dtype::BOOL, load_as<uint8_t>}, {Dtype::U8, load_as<uint8_t>},
      {Dtype::I8, load_as<int8_t>},    {Dtype::U16, load_as<uint16_t>},
      {Dtype::I16, load_as<int16_t>},  {Dtype::U32, load_as<uint32_t>},
      {Dtype::I32, load_as<int32_t>},  {Dtype::U64, load_as<uint64_t>},
      {Dtype::I64, load_as<int64_t>},  {Dtype::F64, load_as<double>}};
  if (const auto load = loads.find(dtype); load != loads.end()) return load->second(bytes, values);
  std::array<float, kValuesAtOnce> storage;
  const std::span<float> widened = std::span(storage).first(bytes.size() / dtype_width(dtype));
  widen(dtype, bytes, widened);
  std::ranges::copy(widened, values.begin());
}

// `elements` counts elements, not bytes.
ValueSums sum_values(const Tensor& before, const Tensor& after, ByteRange elements) {
  const uint64_t width_a = dtype_width(before.dtype()), width_b = dtype_width(after.dtype());
  DataStream one(*before.data(), elements.offset * width_a, elements.length * width_a);
  DataStream other(*after.data(), elements.offset * width_b, elements.length * width_b);
  ValueSums total;
  ValueBatch a, b;
  for (uint64_t done = 0; done < elements.length; done += kValuesAtOnce) {
    const size_t count = std::min<uint64_t>(kValuesAtOnce, elements.length - done);
    load_values(before.dtype(), one.next(count * width_a), a);
    load_values(after.dtype(), other.next(count * width_b), b);
    ValueSums sums;
    for (size_t i = 0; i < count; ++i) {
      const double error = a[i] - b[i];
      sums.largest_error = std::max(sums.largest_error, std::abs(error));
      sums.error_squares += error * error;
      sums.before_squares += a[i] * a[i];
      sums.after_squares += b[i] * b[i];
      sums.products += a[i] * b[i];
    }
    total.add(sums);
  }
  return total;
}

Tensor with_plain_values(const Tensor& tensor) { return decode(tensor, Dtype::F32); }

}  // namespace

std::vector<bool> have_same_bytes(const std::vector<TensorPair>& pairs, Engine& engine) {
  std::vector<std::atomic<bool>> differs(pairs.size());
  // Most tensors that differ do so from the start, and the rest of them is never loaded.
  std::vector<StreamWork> starts, rests;
  for (size_t i = 0; i < pairs.size(); ++i) {
    const auto before = stored_data(pairs[i].before), after = stored_data(pairs[i].after);
    for (size_t part = 0; part < before.size(); ++part) {
      const Data &one = *before[part], &other = *after[part];
      if (one.traits().digest == other.traits().digest) continue;
      const auto share_of = [&](ByteRange range) {
        const auto collect = [&, range, i](Needs& needs) {
          for (const Data* data : {&one, &other})
            if (!differs[i]) data->collect(range.offset, range.length, needs);
        };
        return StreamWork{pairs[i].name, range.length,
                          DataStream::memory_for(one) + DataStream::memory_for(other), collect,
                          [&, range, i] { compare_range(one, other, range, differs[i]); }};
      };
      const uint64_t start = std::min(one.size(), kMiB);
      starts.push_back(share_of({0, start}));
      for (const ByteRange range : stream_segments(one.size() - start))
        rests.push_back(share_of({start + range.offset, range.length}));
    }
  }
  for (const auto* work : {&starts, &rests}) run_stream_work("comparing", *work, engine);
  std::vector<bool> same(pairs.size());
  for (size_t i = 0; i < pairs.size(); ++i) same[i] = !differs[i];
  return same;
}

Digest expression_digest(const Tensor& tensor) {
  Hasher hasher;
  for (const Data* data : stored_data(tensor)) hasher.add(data->traits().digest);
  return hasher.finish();
}

std::vector<Digest> content_digests(const std::vector<NamedTensor>& tensors, uint64_t limit,
                                    Engine& engine) {
  std::vector<Digest> digests(tensors.size());
  std::vector<StreamWork> work;
  work.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto collect = [&, i](Needs& needs) {
      for (const Data* data : stored_data(tensors[i].tensor))
        data->collect(0, std::min(limit, data->size()), needs);
    };
    StreamWork share{tensors[i].name, 0, 0, collect,
                     [&, i] { digests[i] = content_digest(tensors[i].tensor, limit); }};
    for (const Data* data : stored_data(tensors[i].tensor)) {
      share.bytes += std::min(limit, data->size());
      share.memory = std::max(share.memory, DataStream::memory_for(*data));
    }
    work.push_back(std::move(share));
  }
  run_stream_work("finding renames", work, engine);
  return digests;
}

std::vector<std::optional<ValueSums>> compare_values(const std::vector<TensorPair>& pairs,
                                                     Engine& engine) {
  std::vector<std::optional<ValueSums>> totals(pairs.size());
  std::vector<std::pair<size_t, ValueSums>> segments;  // Each has the index of its pair.
  std::vector<StreamWork> work;
  for (size_t i = 0; i < pairs.size(); ++i) {
    const TensorPair& pair = pairs[i];
    if (pair.before.shape() != pair.after.shape() || !has_real_values(pair.before) ||
        !has_real_values(pair.after))
      continue;
    totals[i].emplace();
    // Decoded again for each segment, since a decoder for every tensor at once is large.
    const uint64_t memory = DataStream::memory_for(*with_plain_values(pair.before).data()) +
                            DataStream::memory_for(*with_plain_values(pair.after).data());
    for (const ByteRange elements : stream_segments(element_count(pair.before.shape()))) {
      const auto collect = [&, elements](Needs& needs) {
        for (const Tensor& side : {with_plain_values(pair.before), with_plain_values(pair.after)}) {
          const uint64_t width = dtype_width(side.dtype());
          side.data()->collect(elements.offset * width, elements.length * width, needs);
        }
      };
      work.push_back(
          {pair.name,
           elements.length * dtype_width(pair.before.dtype()) / dtype_block(pair.before.dtype()),
           memory, collect, [&, elements, place = segments.size()] {
             segments[place].second = sum_values(with_plain_values(pair.before),
                                                 with_plain_values(pair.after), elements);
           }});
      segments.emplace_back(i, ValueSums{});
    }
  }
  run_stream_work("measuring", work, engine);
  for (const auto& [place, sums] : segments) totals[place]->add(sums);
  return totals;
}

}  // namespace graftfs
