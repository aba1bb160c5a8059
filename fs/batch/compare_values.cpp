#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>

#include "codec/arithmetic.h"
#include "codec/ggml.h"
#include "fs/batch/compare.h"
#include "fs/batch/data_stream.h"
#include "overlay/model/gguf/blocks.h"
#include "overlay/model/quant/decoded.h"
#include "overlay/model/quant/format.h"

namespace graftfs {
namespace {

constexpr size_t kValuesAtOnce = 2048;

using ValueBatch = std::array<double, kValuesAtOnce>;

// Complex numbers and the dtypes narrower than a byte have no values to compare.
bool has_real_values(const Tensor& tensor) {
  if (tensor.quantized() != nullptr) return tensor.quantized()->format->problem.empty();
  if (is_block_type(tensor.dtype())) return can_decode_blocks(tensor.dtype());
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

Tensor with_plain_values(const Tensor& tensor) {
  if (is_block_type(tensor.dtype())) return decoded_blocks(tensor);
  return tensor.quantized() != nullptr ? decoded(tensor, Dtype::F32) : tensor;
}

}  // namespace

std::vector<std::optional<ValueSums>> compare_values(const std::vector<TensorPair>& pairs,
                                                     Engine& engine) {
  std::vector<std::optional<ValueSums>> totals(pairs.size());
  std::vector<std::pair<size_t, ValueSums>> segments;  // With the place of their pair.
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
