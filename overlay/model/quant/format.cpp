#include "overlay/model/quant/format.h"

#include <algorithm>
#include <array>
#include <tuple>

namespace graftfs {
namespace {

constexpr std::array<std::pair<std::string_view, PartRole>, 16> kPartRoles{{
    {".weight", PartRole::Codes},
    {".weight_packed", PartRole::Codes},
    {".qweight", PartRole::Codes},
    {"_blocks", PartRole::Codes},
    {"", PartRole::Codes},
    {".weight_scale", PartRole::Scales},
    {".weight_scale_inv", PartRole::Scales},
    {".scale", PartRole::Scales},
    {".scales", PartRole::Scales},
    {"_scales", PartRole::Scales},
    {"_scale_inv", PartRole::Scales},
    {".biases", PartRole::Offsets},
    {".weight_zero_point", PartRole::Offsets},
    {".weight_global_scale", PartRole::GlobalScale},
    {".weight_scale_2", PartRole::GlobalScale},
    {".weight_shape", PartRole::WeightShape},
}};

auto compared_fields(const QuantFormat& format) {
  const Encoding& encoding = format.encoding;
  return std::tie(format.declaration->method, format.settings->key, format.name, format.problem,
                  encoding.kind, encoding.bits, encoding.group_size, encoding.scale_dtype,
                  encoding.rounding, encoding.global, format.block_rows, format.offsets,
                  format.transposed);
}

}  // namespace

bool same_format(const QuantFormat& left, const QuantFormat& right) {
  return &left == &right || compared_fields(left) == compared_fields(right);
}

PartRole role_of(const QuantizedPart& part) {
  const auto* found = std::ranges::find(kPartRoles, std::string_view(part.suffix),
                                        &std::pair<std::string_view, PartRole>::first);
  return found != kPartRoles.end() ? found->second : PartRole::Other;
}

const Tensor* find_part(const Quantized& weight, PartRole role) {
  const auto found = std::ranges::find(weight.parts, role, role_of);
  return found != weight.parts.end() ? &found->tensor : nullptr;
}

uint64_t weight_rows_per_row(const QuantFormat& format, const QuantizedPart& part) {
  if (!format.problem.empty() || format.transposed) return 0;
  const PartRole role = role_of(part);
  if (role == PartRole::Codes) return 1;
  const bool like_scales =
      role == PartRole::Scales ||
      (role == PartRole::Offsets && format.offsets != QuantFormat::Offsets::PackedAlongRows);
  return like_scales ? format.block_rows : 0;
}

Tensor weight_shape_part(const Shape& shape) {
  const std::string_view sides = text_of(std::as_bytes(std::span(shape)));
  return {Dtype::I64, {shape.size()}, inline_data(std::string(sides))};
}

}  // namespace graftfs
