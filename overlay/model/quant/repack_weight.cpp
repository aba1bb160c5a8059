#include "overlay/model/quant/repack_weight.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/buffer.h"
#include "codec/arithmetic.h"
#include "codec/repack.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/job.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// No format that `repack` writes has smaller groups of integers.
constexpr uint64_t kLeastIntegerGroup = 32, kLargestMlxGroup = 128;

[[noreturn]] void refuse_rounding(std::string_view what) {
  throw NoCounterpart(fmt::format("{} would be rounded", what), step_key("exact", "false"));
}

CodeRows in_groups_of(CodeRows rows, uint64_t size) {
  if (even_group_size(rows) % size != 0)
    throw NoCounterpart(fmt::format("its groups of {} and rows of {} are not multiples of {}",
                                    rows.encoding.group_size, rows.shape.back(), size));
  return regrouped(std::move(rows), size);
}

Tensor codes_as(const CodeRows& rows, Dtype word) {
  Shape shape = rows.shape;
  if (shape.back() * rows.encoding.bits % dtype_bits(word) != 0)
    throw NoCounterpart(fmt::format("its rows do not fill whole words of {}", dtype_name(word)));
  shape.back() = shape.back() * rows.encoding.bits / dtype_bits(word);
  return {word, std::move(shape), rows.codes};
}

Tensor as_bytes_tensor(const Tensor& tensor) { return {Dtype::U8, tensor.shape(), tensor.data()}; }

Tensor single(const Tensor& scale) {
  if (element_count(scale.shape()) != 1)
    throw NoCounterpart("it has a global scale or input scale for each of its matrices");
  return reshape(scale, {1});
}

// A weight of compressed-tensors, and how its config group differs from that of a scheme.
struct CompressedWeight {
  std::string scheme;
  std::vector<QuantizedPart> parts;
  Json patch = Json::object();
};

CompressedWeight compressed_integers(CodeRows& rows) {
  if (rows.encoding.kind == CodeKind::MlxAffine)
    throw NoCounterpart("its biases are not whole multiples of its scales");
  rows = regrouped(rows, even_group_size(rows));
  if (rows.has_zero_points() && !rows.packed_zero_points) rows = widened(rows, 8);
  CompressedWeight weight{"w4a16",
                          {{".weight_packed", codes_as(rows, Dtype::I32)},
                           {".weight_scale", rows.scales},
                           {".weight_shape", weight_shape_part(rows.shape)}}};
  // Servers have kernels for whole rows, but not for groups of any size.
  if (rows.encoding.group_size == rows.shape.back() && rows.shape.back() > kLargestMlxGroup)
    weight.patch["weights"] = {{"strategy", "channel"}, {"group_size", nullptr}};
  if (rows.packed_zero_points) {
    weight.parts.push_back({".weight_zero_point", *rows.packed_zero_points});
    weight.patch["weights"].update({{"symmetric", false}, {"zp_dtype", "torch.int8"}});
  }
  return weight;
}

CompressedWeight compressed_nvfp4(CodeRows& rows) {
  rows = with_global_use(in_groups_of(rows, 16), GlobalScale::Divides);
  constexpr float kOne = 1;
  const std::string one(text_of(std::as_bytes(std::span(&kOne, 1))));
  CompressedWeight weight{
      "nvfp4",
      {{".weight_packed", codes_as(rows, Dtype::U8)},
       {".weight_scale", rows.scales},
       {".weight_global_scale",
        single(rows.global_scale.value_or(Tensor(Dtype::F32, {1}, inline_data(one))))}}};
  if (!rows.input_scale) return weight;
  weight.parts.push_back({".input_global_scale", single(*rows.input_scale)});
  weight.patch["input_activations"] = {{"num_bits", 4},
                                       {"type", "float"},
                                       {"strategy", "tensor_group"},
                                       {"group_size", 16},
                                       {"symmetric", true},
                                       {"dynamic", "local"},
                                       {"observer", "static_minmax"},
                                       {"scale_dtype", "torch.float8_e4m3fn"}};
  return weight;
}

CompressedWeight compressed_microscaled(CodeRows& rows) {
  rows = in_groups_of(rows, 32);
  const Tensor scales = as_bytes_tensor(rows.scales);
  if (rows.encoding.kind == CodeKind::E2M1)
    return {"mxfp4", {{".weight_packed", codes_as(rows, Dtype::U8)}, {".weight_scale", scales}}};
  return {"mxfp4",
          {{".weight", codes_as(rows, Dtype::F8_E4M3)}, {".weight_scale", scales}},
          {{"format", "mxfp8-quantized"}}};
}

Json static_fp8_settings() {
  return {{"num_bits", 8},     {"type", "float"},  {"strategy", "tensor"},
          {"symmetric", true}, {"dynamic", false}, {"observer", "minmax"}};
}

CompressedWeight compressed_fp8(const CodeRows& rows) {
  const Tensor scales =
      is_plain_float(rows.scales.dtype()) ? rows.scales : cast_tensor(rows.scales, Dtype::F32);
  CompressedWeight weight{"fp8",
                          {{".weight", codes_as(rows, Dtype::F8_E4M3)}, {".weight_scale", scales}}};
  if (rows.block_rows == 0) {
    weight.parts[1].tensor = single(scales);
    weight.patch["weights"]["strategy"] = "tensor";
  } else if (rows.block_rows > 1 || rows.encoding.group_size != rows.shape.back()) {
    weight.scheme = "fp8-block";
    weight.patch["weights"]["block_structure"] = {rows.block_rows, rows.encoding.group_size};
    weight.patch["input_activations"]["group_size"] = rows.encoding.group_size;
  }
  if (!rows.input_scale) return weight;
  weight.parts.push_back({".input_scale", single(*rows.input_scale)});
  weight.patch["input_activations"] = static_fp8_settings();
  weight.patch["input_activations"]["group_size"] = nullptr;
  return weight;
}

// Integers get the narrowest block type that holds them.
CodeRows fitted_integers(CodeRows rows, bool exact) {
  rows = regrouped(rows, even_group_size(rows));
  const unsigned bits = rows.encoding.bits;
  // A bias is rounded, but a zero point can go into the codes.
  if (!exact && rows.has_zero_points() && (bits == 4 || bits == 5))
    rows = with_biases(rows, Dtype::F32);
  const unsigned needed = bits + (rows.has_zero_points() ? 1 : 0);
  if (rows.encoding.kind == CodeKind::MlxAffine && bits > 5)
    throw NoCounterpart("no block type has both a bias and more than 5 bits");
  rows = in_groups_of(widened(rows, needed > 5 ? 8 : std::max(needed, 4U)), kLeastIntegerGroup);
  if (exact && rows.encoding.scale_dtype == Dtype::F32)
    refuse_rounding("GGUF keeps scales in F16, so those in F32");
  return rows;
}

Dtype block_type_for(const Encoding& encoding) {
  using enum Dtype;
  for (const Dtype type : {Q4_0, Q5_0, Q8_0, Q4_1, Q5_1, MXFP4, NVFP4})
    if (const Encoding own = stream_encoding(type).value_or(Encoding{});
        own.kind == encoding.kind && own.bits == encoding.bits &&
        (own.scale_dtype == F16 || own.scale_dtype == encoding.scale_dtype))
      return type;
  throw NoCounterpart("the block types of llama.cpp b9222 have no such codes");
}

// Whether a block's scale has no effect, as in a row of padding.
bool has_only_zeros(const Encoding& encoding, ConstBytes codes, size_t block) {
  const size_t size = kLeastIntegerGroup * encoding.bits / 8;
  const auto zero =
      static_cast<uint8_t>(encoding.kind == CodeKind::Offset ? -(1 << (encoding.bits - 1)) : 0);
  std::array<std::byte, kLeastIntegerGroup> values{};
  shift_codes(codes.subspan(block * size, size), encoding.bits, {&zero, 1}, 8, values);
  return values == decltype(values){};
}

// Rounds a pass's scales, which are input 1, or its biases. Returns false if one is not finite.
bool round_to_f16(const Encoding& encoding, bool exact, const Pass& pass, size_t input, Bytes out) {
  const Dtype from = encoding.scale_dtype;
  if (!convert(from, pass.in[input], Dtype::F16, out)) return false;
  if (!exact || from == Dtype::F16) return true;
  std::vector<float> before(pass.count), after(pass.count);
  widen(from, pass.in[input], before);
  widen(Dtype::F16, out, after);
  for (size_t i = 0; i < pass.count; ++i)
    if (before[i] != after[i] && (input != 1 || !has_only_zeros(encoding, pass.in[0], i)))
      fail("F16 cannot hold the {} {} of {}; `exact: false` lets `repack` round it",
           input == 1 ? "scale" : "bias", before[i], pass.job.inputs()[input].data->origin());
  return true;
}

bool join_pass(Dtype type, const Encoding& encoding, bool exact, const Pass& pass) {
  if (encoding.kind == CodeKind::E2M1) {
    const auto is_negative = [](std::byte scale) { return scale > std::byte{0x80}; };
    if (!all_finite(encoding.scale_dtype, pass.in[1])) return false;
    if (type == Dtype::NVFP4 && std::ranges::any_of(pass.in[1], is_negative))
      fail("GGUF cannot hold the negative scales of {}; use `quantize` in place of `repack`",
           pass.job.inputs()[1].data->origin());
    join_blocks(type, pass.in[0], pass.in[1], {}, pass.out[0]);
    return true;
  }
  const uint64_t size = pass.count * dtype_width(Dtype::F16);
  Buffer scales(size), biases(pass.in.size() > 2 ? size : 0);
  if (!round_to_f16(encoding, exact, pass, 1, scales.bytes()) ||
      (pass.in.size() > 2 && !round_to_f16(encoding, exact, pass, 2, biases.bytes())))
    return false;
  join_blocks(type, pass.in[0], scales.bytes(), biases.bytes(), pass.out[0]);
  return true;
}

}  // namespace

Tensor WeightPacker::pack(CodeRows rows) {
  const bool is_nvfp4 = rows.encoding.scale_dtype == Dtype::F8_E4M3;
  if (rows.global_scale && (family_ == SchemeFamily::Mlx || !is_nvfp4))
    throw NoCounterpart("there is no place for its global scale");
  return family_ == SchemeFamily::Mlx ? pack_mlx(std::move(rows))
                                      : pack_compressed(std::move(rows));
}

Tensor WeightPacker::pack_compressed(CodeRows rows) {
  const Encoding& encoding = rows.encoding;
  const bool is_microscaled = encoding.scale_dtype == Dtype::F8_E8M0 && rows.block_rows == 1;
  if (encoding.kind == CodeKind::E2M1 && is_plain_float(encoding.scale_dtype))
    throw NoCounterpart("its scales are too wide for FP4");
  CompressedWeight weight = rows.has_integers()                      ? compressed_integers(rows)
                            : encoding.scale_dtype == Dtype::F8_E4M3 ? compressed_nvfp4(rows)
                            : encoding.kind == CodeKind::E2M1 || is_microscaled
                                ? compressed_microscaled(rows)
                                : compressed_fp8(rows);
  Declaration declaration = declare_compressed_tensors(
      {weight.scheme, family_, encoding.bits, encoding.group_size, false});
  Json& config = declaration.config;
  Json group = config["config_groups"].front();
  group.update(weight.patch, true);
  config["format"] = group["format"];
  config["config_groups"] = {{"group_0", std::move(group)}};
  // Without this, transformers expects zero points that are not packed.
  if (rows.packed_zero_points) config["dequantize"] = true;
  if (has_cache_scales_) config["kv_cache_scheme"] = static_fp8_settings();
  return join(declaration, std::move(weight.parts));
}

Tensor WeightPacker::pack_mlx(CodeRows rows) {
  const Encoding& encoding = rows.encoding;
  std::string scheme = "mlx-q";
  if (rows.has_integers()) {
    rows = in_groups_of(
        rows, std::max(std::gcd(even_group_size(rows), kLargestMlxGroup), kLeastIntegerGroup));
    // F32 holds the product of a zero point and a scale only if that has 16 bits.
    if (exact_ && rows.has_zero_points() && encoding.scale_dtype == Dtype::F32) {
      if (encoding.bits == 8) refuse_rounding("its biases");
      rows = widened(rows, encoding.bits + 1);
    }
    if (encoding.bits == 7) rows = widened(rows, 8);
    // MLX multiplies a code by its scale in the scale's dtype, and BF16 would blur wide codes.
    const bool needs_f32 =
        rows.has_zero_points() || (encoding.scale_dtype == Dtype::BF16 && encoding.bits > 5);
    // Only K-quants come with biases in F32, and their factors were F16.
    const bool was_f16 = encoding.kind == CodeKind::MlxAffine && encoding.scale_dtype == Dtype::F32;
    rows = with_biases(rows, exact_ && needs_f32  ? Dtype::F32
                             : !exact_ && was_f16 ? Dtype::F16
                                                  : encoding.scale_dtype);
  } else if (is_plain_float(encoding.scale_dtype)) {
    throw NoCounterpart("MLX has FP8 only with scales that are powers of two");
  } else {
    const bool is_nvfp4 = encoding.scale_dtype == Dtype::F8_E4M3;
    scheme = is_nvfp4 ? "mlx-nvfp4" : fmt::format("mlx-mxfp{}", encoding.bits);
    rows = in_groups_of(rows, is_nvfp4 ? 16 : 32);
    rows.scales = as_bytes_tensor(rows.scales);
  }
  std::vector<QuantizedPart> parts{{".weight", codes_as(rows, Dtype::U32)},
                                   {".scales", rows.scales}};
  if (rows.offsets) parts.push_back({".biases", *rows.offsets});
  return join(declare_mlx({scheme, family_, encoding.bits, encoding.group_size, false}),
              std::move(parts));
}

// The result is recognized like a stored weight, so that it decodes as its export would.
Tensor WeightPacker::join(const Declaration& declaration, std::vector<QuantizedPart> parts) {
  const std::string key = declaration.config.dump();
  Tensor weight =
      recognizers_.try_emplace(key, declaration).first->second.join("", std::move(parts));
  if (const std::string& problem = format_of(weight)->problem; !problem.empty())
    throw NoCounterpart(problem);
  return weight;
}

Tensor pack_blocks(CodeRows rows, bool exact) {
  if (rows.has_integers()) rows = fitted_integers(std::move(rows), exact);
  const Dtype type = block_type_for(rows.encoding);
  const uint64_t block = dtype_block(type);
  if (rows.shape.back() % block != 0)
    throw NoCounterpart(fmt::format("its rows of {} are not whole blocks of {}", rows.shape.back(),
                                    dtype_name(type)));
  rows = in_groups_of(rows, type == Dtype::NVFP4 ? 16 : block);
  const Encoding encoding = rows.encoding;
  const uint64_t scale_bytes = block / encoding.group_size * dtype_width(encoding.scale_dtype);
  JobSpec spec{
      .label = fmt::format("repack {}", dtype_name(type)),
      .definition = rows.has_integers()
                        ? fmt::format("1 {} {}", dtype_name(encoding.scale_dtype), exact)
                        : "1",
      .units = element_count(rows.shape) / block,
      .inputs = {{rows.codes, block * encoding.bits / 8}, {rows.scales.data(), scale_bytes}},
      .outputs = {{byte_size(type, rows.shape), dtype_width(type)}},
      .kernel = [=](const Pass& pass) { return join_pass(type, encoding, exact, pass); }};
  if (rows.offsets) spec.inputs.push_back({rows.offsets->data(), scale_bytes});
  return {type, rows.shape, make_job(std::move(spec))[0]};
}

}  // namespace graftfs
