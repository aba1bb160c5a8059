#include "overlay/model/quant/format.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "overlay/model/quant/forms.h"

namespace graftfs {
namespace {

auto compared_fields(const QuantFormat& format) {
  const Encoding& encoding = format.encoding;
  return std::tie(format.declaration->method, format.settings->key, format.name, format.problem,
                  encoding.kind, encoding.bits, encoding.group_size, encoding.scale_dtype,
                  encoding.rounding, encoding.global, format.block_rows, format.offsets,
                  format.transposed, format.scales_per_scale, format.declaration->layout);
}

}  // namespace

const QuantFormat* format_of(const Tensor& tensor) {
  const Quantized* weight = tensor.is_absent() ? nullptr : tensor.quantized();
  return weight != nullptr ? weight->format.get() : nullptr;
}

bool is_plain(const Tensor& tensor) { return !tensor.is_absent() && tensor.quantized() == nullptr; }

std::string stored_state(const Tensor& tensor) {
  const QuantFormat* format = format_of(tensor);
  return format != nullptr ? "quantized " + format->settings->key : "";
}

bool same_format(const QuantFormat& left, const QuantFormat& right) {
  return &left == &right || compared_fields(left) == compared_fields(right);
}

PartRole role_of(const QuantizedPart& part) {
  // No form lists these, since only `dequantize` joins them with their weights.
  if (part.suffix == ".scale_weight" || part.suffix == "_scale") return PartRole::Scales;
  return role_of_suffix(part.suffix).value_or(PartRole::Other);
}

const Tensor* find_part(const Quantized& weight, PartRole role) {
  const auto found = std::ranges::find(weight.parts, role, role_of);
  return found != weight.parts.end() ? &found->tensor : nullptr;
}

uint64_t weight_rows_per_row(const QuantFormat& format, const QuantizedPart& part) {
  if (!format.problem.empty() || format.transposed ||
      lists_only_exceptions(format.declaration->method))
    return 0;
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
