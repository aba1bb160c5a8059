#include "overlay/model/quant/encoder.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/buffer.h"
#include "base/error.h"
#include "base/parallel.h"
#include "codec/arithmetic.h"
#include "overlay/model/quant/declaration.h"
#include "overlay/model/quant/forms.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reduction.h"

namespace graftfs {
namespace {

constexpr uint64_t kDeclaredBlockSide = 128;

struct CompressedPreset {
  std::string_view scheme, group, format, type, strategy;
  std::string_view scale_dtype;     // Empty if it is the weight's.
  std::string_view input_strategy;  // Empty if activations are not quantized.
};

constexpr std::array<CompressedPreset, 6> kCompressedPresets{{
    {"fp8", "FP8_DYNAMIC", "float-quantized", "float", "channel", "", "token"},
    {"fp8-block", "FP8_BLOCK", "float-quantized", "float", "block", "", "group"},
    {"w8a16", "W8A16", "pack-quantized", "int", "group", "", ""},
    {"w4a16", "W4A16", "pack-quantized", "int", "group", "", ""},
    {"nvfp4", "NVFP4A16", "nvfp4-pack-quantized", "float", "tensor_group", "torch.float8_e4m3fn",
     ""},
    {"mxfp4", "MXFP4A16", "mxfp4-pack-quantized", "float", "group", "torch.uint8", ""},
}};

Json quantization_arguments(unsigned bits, std::string_view type, std::string_view strategy,
                            uint64_t group_size) {
  return {{"actorder", nullptr},
          {"block_structure",
           strategy == "block" ? Json{kDeclaredBlockSide, kDeclaredBlockSide} : Json()},
          {"dynamic", false},
          {"group_size", strategy.ends_with("group") ? Json(group_size) : Json()},
          {"num_bits", bits},
          {"observer", "memoryless_minmax"},
          {"observer_kwargs", Json::object()},
          {"scale_dtype", nullptr},
          {"strategy", strategy},
          {"symmetric", true},
          {"type", type},
          {"zp_dtype", nullptr}};
}

}  // namespace

Declaration declare_compressed_tensors(const Scheme::Facts& scheme) {
  const auto* preset =
      std::ranges::find(kCompressedPresets, scheme.name, &CompressedPreset::scheme);
  if (preset == kCompressedPresets.end()) fail("{} has no compressed-tensors preset", scheme.name);
  Json weights =
      quantization_arguments(scheme.bits, preset->type, preset->strategy, scheme.group_size);
  if (!preset->scale_dtype.empty()) weights["scale_dtype"] = preset->scale_dtype;
  Json inputs;
  if (!preset->input_strategy.empty()) {
    inputs = quantization_arguments(8, "float", preset->input_strategy, kDeclaredBlockSide);
    inputs["dynamic"] = true;
    inputs["observer"] = nullptr;
  }
  Json groups = Json::object();
  groups[std::string(preset->group)] = {{"format", preset->format},
                                        {"input_activations", inputs},
                                        {"output_activations", nullptr},
                                        {"targets", Json::array({"Linear"})},
                                        {"weights", weights}};
  Json config{{"config_groups", groups},
              {"format", preset->format},
              {"global_compression_ratio", nullptr},
              {"ignore", Json::array()},
              {"kv_cache_scheme", nullptr},
              {"quant_method", "compressed-tensors"},
              {"quantization_status", "compressed"},
              {"transform_config", Json::object()},
              {"version", "0.18.0"}};
  return {QuantMethod::CompressedTensors, "compressed-tensors", std::move(config), nullptr};
}

Declaration declare_mlx(const Scheme::Facts& scheme) {
  const std::string kind = scheme.name.substr(scheme.name.find('-') + 1);
  Json config{{"group_size", scheme.group_size},
              {"bits", scheme.bits},
              {"mode", kind.starts_with('q') ? "affine" : kind}};
  return {QuantMethod::Mlx, "mlx", std::move(config), nullptr};
}

namespace {

class LargestMagnitude final : public Reduction {
 public:
  LargestMagnitude(Dtype dtype, std::vector<JobInput> weights)
      : Reduction(fmt::format("largest magnitude 1 {}", dtype_name(dtype)), std::move(weights),
                  sizeof(float)),
        dtype_(dtype) {}

  // Returns a multiple of `least` that wastes no work in reading `data`.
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

uint64_t rows_of_matrix(const Shape& shape) {
  return shape.size() < 2 ? 1 : shape[shape.size() - 2];
}

class Encoder {
 public:
  explicit Encoder(std::shared_ptr<const Scheme> scheme)
      : scheme_(std::move(scheme)),
        recognizer_(std::ranges::find(weight_forms(), scheme_->facts().family, &WeightForm::schemes)
                        ->declare(scheme_->facts())) {}

  // Whether it has encoded a weight of this dtype and shape, with importances or without. Encoding
  // another such weight changes nothing in the encoder, so several threads may do that at once.
  bool knows(const Tensor& weight, bool is_weighted) const {
    const Dtype dtype = weight.dtype();
    return layouts_.contains(std::tie(dtype, weight.shape(), is_weighted));
  }

  // `magnitude` is the largest in the weight's fused set, for a scheme that needs one.
  Tensor encode(const Tensor& weight, const ReductionPtr& magnitude, const Tensor* importances);

 private:
  // What all weights of one dtype and shape have in common.
  struct Layout {
    std::shared_ptr<const Job::Method> method;
    uint64_t unit_bytes;  // The input bytes in one unit of work.
    std::vector<SchemePart> parts;
    std::shared_ptr<const QuantFormat> format;
    Dtype decoded_dtype;
  };

  Layout& layout_of(Dtype dtype, const Shape& shape, bool is_weighted);

  std::shared_ptr<const Scheme> scheme_;
  Recognizer recognizer_;
  // A large model has many weights of few shapes.
  std::map<std::tuple<Dtype, Shape, bool>, Layout, std::less<>> layouts_;
};

Encoder::Layout& Encoder::layout_of(Dtype dtype, const Shape& shape, bool is_weighted) {
  if (const auto known = layouts_.find(std::tie(dtype, shape, is_weighted));
      known != layouts_.end())
    return known->second;
  Layout layout{};
  const auto kernel = [scheme = scheme_, dtype, shape, is_weighted](const Pass& pass) {
    EncodeRun run{dtype, shape, pass.in[0], 0};
    if (const auto& reductions = pass.job.reductions(); !reductions.empty())
      run.shared_magnitude = reductions[0]->number();
    if (!is_weighted) return scheme->encode(run, pass.out);
    return run_by_matrix(pass, rows_of_matrix(shape), shape.back(),
                         [&](ConstBytes in, auto out, auto importances) {
                           run.values = in;
                           run.importances = importances;
                           return scheme->encode(run, out);
                         });
  };
  const uint64_t unit_elements = is_weighted ? shape.back() : scheme_->unit_elements(shape);
  const uint64_t scheme_units = unit_elements / scheme_->unit_elements(shape);
  layout.unit_bytes = unit_elements * dtype_width(dtype);
  layout.parts = scheme_->parts(dtype, shape);
  JobSpec spec{.label = scheme_->facts().name,
               .definition = fmt::format("1 {} {} {}", scheme_->facts().group_size,
                                         dtype_name(dtype), shape_text(shape)),
               .units = ceil_div(element_count(shape), unit_elements),
               .kernel = kernel,
               .rounds = dtype};
  if (is_weighted) {
    spec.definition += " search 1";
    // Each pass prepares the importances, which only many rows repay.
    spec.pass_bytes = std::clamp(16 * layout.unit_bytes, spec.pass_bytes, kMiB);
  }
  // A pass covers at least one unit, so that a later step asks for whole bands of blocks.
  spec.pass_bytes = std::max(spec.pass_bytes, layout.unit_bytes);
  for (const SchemePart& part : layout.parts)
    spec.outputs.push_back({byte_size(part.dtype, part.shape), part.unit_bytes * scheme_units});
  layout.method = method_of(std::move(spec));
  return layouts_[{dtype, shape, is_weighted}] = std::move(layout);
}

Tensor Encoder::encode(const Tensor& weight, const ReductionPtr& magnitude,
                       const Tensor* importances) {
  const Shape& shape = weight.shape();
  Layout& layout = layout_of(weight.dtype(), shape, importances != nullptr);
  std::vector<JobInput> inputs{{weight.data(), layout.unit_bytes}};
  if (importances != nullptr) {
    if (importances->dtype() != Dtype::F32 ||
        element_count(importances->shape()) != element_count(shape) / rows_of_matrix(shape))
      fail("importances of {} do not fit its shape {}", shape_text(importances->shape()),
           shape_text(shape));
    inputs.push_back({importances->data(), 0});
  }
  std::vector<DataPtr> outputs = make_job(layout.method, std::move(inputs),
                                          std::vector<ReductionPtr>(magnitude ? 1 : 0, magnitude));
  std::vector<QuantizedPart> parts;
  parts.reserve(outputs.size());
  for (const SchemePart& part : layout.parts)
    parts.push_back({std::string(part.suffix),
                     Tensor(part.dtype, part.shape, std::move(outputs[parts.size()]))});
  if (layout.format)
    return {layout.decoded_dtype, shape, Quantized{layout.format, std::move(parts)}};

  // The result is recognized like a stored weight, so that it decodes as its export would.
  Tensor quantized = recognizer_.join("", std::move(parts));
  layout.format = quantized.quantized()->format;
  layout.decoded_dtype = quantized.dtype();
  return quantized;
}

constexpr size_t kWeightsPerTask = 1024;

using FusedSet = std::vector<Tensors::value_type*>;

ReductionPtr shared_magnitude(const FusedSet& set) {
  const auto& [first_name, first] = *set.front();
  std::vector<Tensor> weights;
  for (const auto* weight : set) {
    const auto& [name, tensor] = *weight;
    if (tensor.dtype() != first.dtype())
      fail("{} and {} share a global scale but not a dtype; `cast` them first", first_name, name);
    weights.push_back(tensor);
  }
  return largest_magnitude_of(weights);
}

}  // namespace

bool run_by_matrix(const Pass& pass, uint64_t units, size_t count, const MatrixKernel& kernel) {
  const std::vector<JobInput>& inputs = pass.job.inputs();
  const uint64_t in_bytes = inputs[0].unit_bytes;
  std::vector<float> of_matrix(count, 1);
  std::vector<Bytes> out(pass.out.size());
  for (uint64_t done = 0, length = 0; done < pass.count; done += length) {
    const uint64_t first = pass.first + done;
    length = std::min(pass.count - done, units - first % units);
    if (inputs.size() > 1)
      inputs[1].data->read(first / units * count * sizeof(float),
                           std::as_writable_bytes(std::span(of_matrix)));
    for (size_t i = 0; i < out.size(); ++i)
      out[i] = pass.out[i].subspan(pass.job.output_range(i, pass.first, done).length,
                                   pass.job.output_range(i, first, length).length);
    if (!kernel(pass.in[0].subspan(done * in_bytes, length * in_bytes), out, of_matrix))
      return false;
  }
  return true;
}

ReductionPtr largest_magnitude_of(const std::vector<Tensor>& weights) {
  std::vector<JobInput> inputs;
  inputs.reserve(weights.size());
  for (const Tensor& weight : weights)
    inputs.push_back({weight.data(), LargestMagnitude::step_for(*weight.data(), 4 * kMiB)});
  return std::make_shared<LargestMagnitude>(weights.front().dtype(), std::move(inputs));
}

Tensor encode_mlx(const Tensor& values, const Tensor& like) {
  const std::shared_ptr<const QuantFormat>& format = like.quantized()->format;
  if (values.shape().size() < 2 || values.shape().back() % format->encoding.group_size != 0)
    fail("its shape {} does not fit {}; `skip` it", shape_text(values.shape()), format->name);
  const Tensor weight = Encoder(make_scheme(format->name, format->encoding.group_size))
                            .encode(cast_tensor(values, like.dtype()), nullptr, nullptr);
  return {like.dtype(), values.shape(), Quantized{format, weight.quantized()->parts}};
}

void encode_weights(Tensors& tensors, Names names, const std::shared_ptr<const Scheme>& scheme,
                    const ModelLayout& layout, const Tensors& importances, unsigned threads) {
  // The weights that a server fuses share a global scale. Without one, all are a single set.
  const bool shares = scheme->facts().needs_shared_magnitude;
  std::map<std::string, FusedSet> sets;
  auto found = tensors.end();
  for (const std::string& name : names)
    if (found = find_after(tensors, found, name); found != tensors.end())
      sets[shares ? layout.names().fused_matrix(name).value_or(name) : ""].push_back(&*found);
  names = Names();  // Their memory serves the jobs.

  Encoder encoder(scheme);
  const auto importances_of = [&](const Tensors::value_type& weight) -> const Tensor* {
    const auto entry = importances.find(weight.first);
    const bool has_use = entry != importances.end() && element_count(weight.second.shape()) != 0;
    return has_use ? &entry->second : nullptr;
  };
  const auto encode = [&](Tensors::value_type& weight, const ReductionPtr& magnitude) {
    weight.second = with_context(weight.first, [&] {
      return encoder.encode(weight.second, magnitude, importances_of(weight));
    });
  };
  std::vector<std::pair<Tensors::value_type*, ReductionPtr>> known;
  known.reserve(tensors.size());
  for (const auto& [fused, set] : sets) {
    const ReductionPtr magnitude = shares ? shared_magnitude(set) : nullptr;
    for (auto* weight : set) {
      if (encoder.knows(weight->second, importances_of(*weight) != nullptr))
        known.emplace_back(weight, magnitude);
      else
        encode(*weight, magnitude);
    }
  }
  parallel_for(ceil_div(known.size(), kWeightsPerTask), threads, [&](size_t task) {
    const size_t end = std::min(known.size(), (task + 1) * kWeightsPerTask);
    for (size_t at = task * kWeightsPerTask; at < end; ++at)
      encode(*known[at].first, known[at].second);
  });
}

}  // namespace graftfs
