#include "overlay/model/quant/encoder.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/buffer.h"
#include "base/error.h"
#include "codec/arithmetic.h"
#include "overlay/model/quant/scheme_declaration.h"
#include "overlay/tensor/reduction.h"

namespace graftfs {
namespace {

class LargestMagnitude final : public Reduction {
 public:
  LargestMagnitude(Dtype dtype, std::vector<JobInput> weights)
      : Reduction(fmt::format("largest magnitude 1 {}", dtype_name(dtype)), std::move(weights),
                  sizeof(float)),
        dtype_(dtype) {}

  // A multiple of `least` that wastes no work in reading `data`.
  static uint64_t step_for(const Data& data, uint64_t least) {
    return round_up(std::clamp(data.traits().grain, least, kMaxUnitBytes), least);
  }

  void combine(Totals& totals, const Summary& next) const override {
    totals.resize(1);
    totals[0] = std::max<double>(totals[0], next[0]);
  }

  std::vector<float> conclude(const Totals& totals) const override {
    return {totals.empty() ? 0 : static_cast<float>(totals[0])};
  }

 private:
  Summary summarize_range(const Data& input, ByteRange range) const override {
    Buffer buffer(std::min(step_for(input, 256 * kKiB), range.length));
    float largest = 0;
    for (uint64_t offset = range.offset; offset < end_of(range); offset += buffer.size()) {
      const Bytes block = buffer.bytes().first(std::min(buffer.size(), end_of(range) - offset));
      input.read(offset, block);
      const float magnitude = largest_magnitude(dtype_, block);
      if (!std::isfinite(magnitude))
        fail("{} holds NaN or infinity, so it cannot be quantized; repair it or `skip` it",
             input.origin());
      largest = std::max(largest, magnitude);
    }
    return {largest};
  }

  Dtype dtype_;
};

}  // namespace

Encoder::Encoder(std::shared_ptr<const Scheme> scheme)
    : scheme_(std::move(scheme)), recognizer_(scheme_declaration(scheme_->facts())) {}

Encoder::Layout& Encoder::layout_of(Dtype dtype, const Shape& shape) {
  Layout& layout = layouts_[{dtype, shape}];
  if (layout.method) return layout;
  const auto kernel = [scheme = scheme_, dtype, shape](const Pass& pass) {
    EncodeRun run{dtype, shape, pass.in[0], 0};
    if (const auto& reductions = pass.job.reductions(); !reductions.empty())
      std::memcpy(&run.shared_magnitude, reductions[0]->value().data(), sizeof(float));
    return scheme->encode(run, pass.out);
  };
  const uint64_t unit_elements = scheme_->unit_elements(shape);
  layout.unit_bytes = unit_elements * dtype_width(dtype);
  layout.parts = scheme_->parts(dtype, shape);
  JobSpec spec{.label = scheme_->facts().name,
               .definition = fmt::format("1 {} {} {}", scheme_->facts().group_size,
                                         dtype_name(dtype), shape_text(shape)),
               .units = ceil_div(element_count(shape), unit_elements),
               .kernel = kernel};
  // So that a later step asks for whole bands of blocks.
  spec.pass_bytes = std::max(spec.pass_bytes, layout.unit_bytes);
  for (const SchemePart& part : layout.parts)
    spec.outputs.push_back({byte_size(part.dtype, part.shape), part.unit_bytes});
  layout.method = method_of(std::move(spec));
  return layout;
}

Tensor Encoder::encode(const Tensor& weight, const ReductionPtr& magnitude) {
  const Shape& shape = weight.shape();
  Layout& layout = layout_of(weight.dtype(), shape);
  std::vector<DataPtr> outputs = make_job(layout.method, {{weight.data(), layout.unit_bytes}},
                                          std::vector<ReductionPtr>(magnitude ? 1 : 0, magnitude));
  std::vector<QuantizedPart> parts;
  parts.reserve(outputs.size());
  for (const SchemePart& part : layout.parts)
    parts.push_back({std::string(part.suffix),
                     Tensor(part.dtype, part.shape, std::move(outputs[parts.size()]))});
  if (layout.format)
    return {layout.decoded_dtype, shape, Quantized{layout.format, std::move(parts)}};

  // Recognized like a stored weight, so that it decodes as its export would.
  Tensor quantized = recognizer_.join("", std::move(parts));
  layout.format = quantized.quantized()->format;
  layout.decoded_dtype = quantized.dtype();
  return quantized;
}

ReductionPtr shared_magnitude(Dtype dtype, const std::vector<DataPtr>& weights) {
  std::vector<JobInput> inputs;
  inputs.reserve(weights.size());
  for (const DataPtr& weight : weights)
    inputs.push_back({weight, LargestMagnitude::step_for(*weight, 4 * kMiB)});
  return std::make_shared<LargestMagnitude>(dtype, std::move(inputs));
}

}  // namespace graftfs
