#include "overlay/tensor/reduction.h"

#include <cstring>

namespace graftfs {
namespace {

uint64_t parts_in(const JobInput& input) {
  return input.unit_bytes == 0 ? 0 : ceil_div(input.data->size(), input.unit_bytes);
}

}  // namespace

Reduction::Reduction(std::string_view definition, std::vector<JobInput> inputs, uint64_t size,
                     std::vector<ReductionPtr> earlier)
    : traits_{.size = size, .computed = true},
      inputs_(std::move(inputs)),
      earlier_(std::move(earlier)) {
  Hasher hasher;
  hasher.add("reduction").add(definition).add(size);
  for (const JobInput& input : inputs_) {
    traits_.inherit(input.data->traits());
    hasher.add(input.data->traits().digest);
  }
  for (const ReductionPtr& reduction : earlier_) {
    traits_.inherit(reduction->traits());
    hasher.add(reduction->traits().digest);
  }
  traits_.digest = hasher.finish();
  // Readers of the value never read the inputs.
  traits_.grain = 0;
  traits_.terms = 1;
}

uint64_t Reduction::input_bytes() const {
  uint64_t bytes = 0;
  for (const JobInput& input : inputs_) bytes += input.data->size();
  return bytes;
}

size_t Reduction::part_count() const {
  size_t count = 0;
  for (const JobInput& input : inputs_) count += parts_in(input);
  return count;
}

std::pair<const Data*, ByteRange> Reduction::find_part(size_t part) const {
  auto input = inputs_.begin();
  for (; part >= parts_in(*input); ++input) part -= parts_in(*input);
  const uint64_t offset = part * input->unit_bytes;
  return {input->data.get(), {offset, std::min(input->unit_bytes, input->data->size() - offset)}};
}

void Reduction::collect(size_t part, Needs& needs) const {
  const auto [data, range] = find_part(part);
  data->collect(range.offset, range.length, needs);
  for (const JobInput& input : inputs_) {
    if (input.unit_bytes != 0) continue;
    const ByteRange read = input.range_beside(range);
    input.data->collect(read.offset, read.length, needs);
  }
  for (const ReductionPtr& reduction : earlier_) needs.reductions.push_back(reduction.get());
}

Reduction::Summary Reduction::summarize(size_t part) const {
  const auto [data, range] = find_part(part);
  return summarize_range(*data, range);
}

void Reduction::set_value(ConstBytes value) const {
  const std::lock_guard lock(mutex_);
  if (!ready_) value_.assign(value.begin(), value.end());
  ready_ = true;
}

float Reduction::number() const {
  float result = 0;
  std::memcpy(&result, value().data(), sizeof result);
  return result;
}

ConstBytes Reduction::value() const {
  if (ready_) return value_;
  const std::lock_guard lock(mutex_);
  if (ready_) return value_;
  Totals totals;
  for (size_t part = 0; part < part_count(); ++part) combine(totals, summarize(part));
  const std::vector<float> found = conclude(totals);
  const ConstBytes bytes = std::as_bytes(std::span(found));
  value_.assign(bytes.begin(), bytes.end());
  ready_ = true;
  return value_;
}

}  // namespace graftfs
