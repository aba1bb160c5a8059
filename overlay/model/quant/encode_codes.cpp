// Encodes values in the form of a weight that `decode_codes` reads.

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "codec/arithmetic.h"
#include "codec/encode.h"
#include "overlay/model/quant/encoder.h"
#include "overlay/model/quant/forms.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reduction.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

constexpr uint64_t kRowsOfWholeWords = 32;  // Zero points that run down a column, at any width.

// Returns magnitude / range as one number of that dtype, or its reciprocal.
DataPtr scale_of_magnitude(const ReductionPtr& magnitude, float range, bool inverts, Dtype dtype) {
  const auto kernel = [=](const Pass& pass) {
    const float peak = pass.job.reductions()[0]->number();
    const float scale = peak == 0 ? 1 : inverts ? range / peak : peak / range;
    return narrow({&scale, 1}, dtype, pass.out[0]);
  };
  return make_job({.label = "scale",
                   .definition = fmt::format("1 {} {} {}", range, inverts, dtype_name(dtype)),
                   .units = 1,
                   .outputs = {{dtype_width(dtype), dtype_width(dtype)}},
                   .kernel = kernel,
                   .reductions = {magnitude}})
      .front();
}

// Lays out the job for one weight, and is its kernel.
struct RowEncoder {
  enum Input : uint8_t { Values, Factor, GroupIndex, OldScales, OldZeroPoints };

  Encoding encoding;
  unsigned value_bits;
  Dtype dtype;
  uint64_t rows, columns;  // Of one matrix.
  uint64_t block_rows;     // 0 if each matrix has one scale, which is given as the Factor.
  QuantFormat::Offsets offsets;

  uint64_t groups() const { return ceil_div(columns, encoding.group_size); }
  uint64_t band_rows() const { return std::max<uint64_t>(block_rows, 1); }
  bool packs_zeros() const { return offsets == QuantFormat::Offsets::PackedAlongRows; }
  uint64_t unit_rows() const { return packs_zeros() ? kRowsOfWholeWords : band_rows(); }

  std::string definition() const {
    return fmt::format("2 {} {} {} {} {} {} {} {} {} {} {}", static_cast<int>(encoding.kind),
                       encoding.bits, value_bits, encoding.group_size,
                       dtype_name(encoding.scale_dtype), static_cast<int>(encoding.global),
                       dtype_name(dtype), rows, columns, block_rows, static_cast<int>(offsets));
  }

  void store_zeros(std::span<const int8_t> zeros, Bytes out) const {
    if (!packs_zeros()) {
      std::ranges::copy(std::as_bytes(zeros), out.begin());
      return;
    }
    std::ranges::fill(out, std::byte{});
    for (uint64_t i = 0; i < zeros.size(); ++i) {
      const unsigned field = zeros[i] + (1 << (encoding.bits - 1));
      for (unsigned bit = 0; bit < encoding.bits; ++bit) {
        const uint64_t place = i / groups() * encoding.bits + bit;
        out[(place / 32 * groups() + i % groups()) * 4 + place % 32 / 8] |=
            static_cast<std::byte>((field >> bit & 1) << place % 8);
      }
    }
  }

  bool operator()(const Pass& pass) const {
    const std::vector<JobInput>& inputs = pass.job.inputs();
    const std::vector<uint32_t> group_of = read_group_index(*inputs[GroupIndex].data, groups());
    const uint64_t row_bytes = columns * dtype_width(dtype),
                   code_bytes = columns * encoding.bits / 8;
    const uint64_t count = pass.in[Values].size() / row_bytes;
    const uint64_t scale_bytes = groups() * dtype_width(encoding.scale_dtype);
    const bool has_zeros = offsets != QuantFormat::Offsets::None;
    std::vector<int8_t> zeros(has_zeros ? ceil_div(count, band_rows()) * groups() : 0);
    std::vector<float> values;
    std::array<std::byte, sizeof(float)> given{};
    EncodeBand band{.columns = columns,
                    .group_of = group_of,
                    .value_bits = value_bits,
                    .has_scales = block_rows == 0};
    if (encoding.global != GlobalScale::None)
      inputs[Factor].data->read(0, std::as_writable_bytes(std::span(&band.global_scale, 1)));

    for (uint64_t row = 0, place = 0; row < count; row += band_rows(), ++place) {
      const uint64_t height = std::min(band_rows(), count - row);
      values.resize(height * columns);
      widen(dtype, pass.in[Values].subspan(row * row_bytes, height * row_bytes), values);
      band.values = values;
      band.codes = pass.out[0].subspan(row * code_bytes, height * code_bytes);
      band.scales = band.has_scales ? Bytes(given).first(scale_bytes)
                                    : pass.out[1].subspan(place * scale_bytes, scale_bytes);
      if (band.has_scales)
        inputs[Factor].data->read((pass.first + row) / rows * scale_bytes, band.scales);
      if (has_zeros) band.zero_points = std::span(zeros).subspan(place * groups(), groups());
      const auto of_band = [&](Input input) {
        return pass.in[input].empty() ? ConstBytes()
                                      : pass.in[input].subspan(place * scale_bytes, scale_bytes);
      };
      band.first_row = pass.first * unit_rows() + row;
      band.old_scales = of_band(OldScales);
      band.old_zero_points = of_band(OldZeroPoints);
      const Encoded result = encode(encoding, band);
      if (result == Encoded::OverGlobalScale)
        fail(
            "{} has outgrown the global scale that it shares with weights which are unchanged; "
            "use `quantize: nvfp4` in place of `same`",
            inputs[Values].data->origin());
      if (result == Encoded::NotFinite) return false;
    }
    if (has_zeros) store_zeros(zeros, pass.out[2]);
    return true;
  }
};

RowEncoder row_encoder(const Tensor& values, const Quantized& like) {
  const QuantFormat& format = *like.format;
  const Shape& shape = values.shape();
  const uint64_t declared = count_in(value_at(format.settings->json, "weights.num_bits"));
  RowEncoder encoder{format.encoding, format.encoding.bits, values.dtype(), shape[shape.size() - 2],
                     shape.back(),    format.block_rows,    format.offsets};
  if (format.encoding.kind == CodeKind::Signed && declared >= 2 && declared < 8)
    encoder.value_bits = static_cast<unsigned>(declared);
  if (encoder.encoding.group_size == 0) encoder.encoding.group_size = encoder.columns;

  const Tensor* index = find_part(like, PartRole::GroupIndex);
  const unsigned word = dtype_bits(like.parts.front().tensor.dtype());
  if (element_count(shape) == 0 || encoder.columns * format.encoding.bits % word != 0 ||
      (shape.size() > 2 && encoder.rows % encoder.unit_rows() != 0) ||
      (index != nullptr && element_count(index->shape()) != encoder.columns))
    fail("its shape {} does not fit {}; `skip` it", shape_text(shape), format.name);
  if (format.block_rows == 0 && (format.offsets != QuantFormat::Offsets::None ||
                                 !is_plain_float(format.encoding.scale_dtype)))
    fail("graftfs does not encode {} with such a scale for the whole weight; `skip` it",
         format.name);
  return encoder;
}

// Returns one scale for each matrix.
DataPtr matrix_scales(const Tensor& values, const RowEncoder& encoder) {
  const Tensor matrices =
      reshape(values, {element_count(values.shape()) / encoder.rows / encoder.columns, encoder.rows,
                       encoder.columns});
  std::vector<DataPtr> scales;
  for (uint64_t place = 0; place < matrices.shape()[0]; ++place)
    scales.push_back(scale_of_magnitude(largest_magnitude_of({take(matrices, place)}),
                                        code_range(encoder.encoding.kind, encoder.value_bits),
                                        false, encoder.encoding.scale_dtype));
  return join(scales);
}

// Returns the scales and the zero points of integers, as far as the values may still lie on them.
std::array<JobInput, 2> old_grids(const Tensor& values, const Tensor& like,
                                  const RowEncoder& encoder) {
  const Encoding& encoding = encoder.encoding;
  std::array<JobInput, 2> grids{{{zero_data(0), 0}, {zero_data(0), 0}}};
  if ((encoding.kind != CodeKind::Offset && encoding.kind != CodeKind::Signed) ||
      encoding.global != GlobalScale::None || !is_plain_float(encoding.scale_dtype) ||
      encoder.block_rows == 0 || values.shape() != like.shape())
    return grids;
  const uint64_t unit_bytes = encoder.unit_rows() / encoder.band_rows() * encoder.groups() *
                              dtype_width(encoding.scale_dtype);
  grids[0] = {find_part(*like.quantized(), PartRole::Scales)->data(), unit_bytes};
  if (encoder.offsets != QuantFormat::Offsets::None)
    grids[1] = {offsets_like_scales(like).data(), unit_bytes};
  return grids;
}

// `values` have the orientation of the codes.
Quantized encoded_rows(const Tensor& values, const Tensor& like) {
  Quantized weight = *like.quantized();
  const RowEncoder encoder = row_encoder(values, weight);
  const uint64_t rows = element_count(values.shape()) / encoder.columns;
  const uint64_t unit = encoder.unit_rows(), bands = unit / encoder.band_rows();
  const auto part_or_nothing = [&](PartRole role) {
    const Tensor* part = find_part(weight, role);
    return part != nullptr ? part->data() : zero_data(0);
  };
  const DataPtr factor = encoder.block_rows == 0 ? matrix_scales(values, encoder)
                                                 : part_or_nothing(PartRole::GlobalScale);

  const unsigned bits = encoder.encoding.bits;
  Shape codes = values.shape(), grid = values.shape();
  codes.back() = encoder.columns * bits / dtype_bits(weight.parts.front().tensor.dtype());
  grid.back() = encoder.groups();
  grid[grid.size() - 2] = ceil_div(encoder.rows, encoder.band_rows());
  Shape zeros = grid;
  if (encoder.packs_zeros()) zeros[0] = ceil_div(rows * bits, 32);

  // The job's outputs, in order.
  struct Made {
    PartRole role;
    Shape shape;
    uint64_t unit_bytes;
  };
  std::vector<Made> made{{PartRole::Codes, codes, unit * encoder.columns * bits / 8}};
  if (encoder.block_rows != 0)
    made.push_back({PartRole::Scales, grid,
                    bands * encoder.groups() * dtype_width(encoder.encoding.scale_dtype)});
  if (encoder.offsets != QuantFormat::Offsets::None)
    made.push_back(
        {PartRole::Offsets, zeros, encoder.groups() * (encoder.packs_zeros() ? 4 * bits : 1)});

  JobSpec spec{
      .label = "quantize as " + weight.format->name,
      .definition = encoder.definition(),
      .units = ceil_div(rows, unit),
      .inputs = {{float_data(values), unit * encoder.columns * dtype_width(values.dtype())},
                 {factor, 0},
                 {part_or_nothing(PartRole::GroupIndex), 0}},
      .kernel = encoder};
  std::ranges::copy(old_grids(values, like, encoder), std::back_inserter(spec.inputs));
  spec.pass_bytes = std::max(spec.pass_bytes, spec.inputs[0].unit_bytes);
  for (const Made& each : made)
    spec.outputs.push_back(
        {byte_size(find_part(weight, each.role)->dtype(), each.shape), each.unit_bytes});
  const std::vector<DataPtr> outputs = make_job(std::move(spec));

  for (QuantizedPart& part : weight.parts) {
    const PartRole role = role_of(part);
    if (const auto own = std::ranges::find(made, role, &Made::role); own != made.end())
      part.tensor = {part.tensor.dtype(), own->shape, outputs[own - made.begin()]};
    else if (role == PartRole::Scales)
      part.tensor = {part.tensor.dtype(), part.tensor.shape(), factor};
  }
  return weight;
}

}  // namespace

Tensor encode_codes(const Tensor& values, const Tensor& like) {
  const Shape& shape = values.shape();
  const QuantFormat& format = *like.quantized()->format;
  // Stacks keep their parts under other names than matrices do, and may have a scale for each.
  if (shape.size() != like.shape().size() ||
      (shape != like.shape() &&
       (format.transposed || (format.block_rows == 0 && shape.size() > 2))))
    fail("it was {} as {}, and cannot be {}; `skip` it", shape_text(like.shape()), format.name,
         shape_text(shape));
  std::vector<size_t> axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::swap(axes.back(), axes[axes.size() - 2]);

  Quantized weight = encoded_rows(format.transposed ? permute(values, axes) : values, like);
  if (format.transposed) {
    // Its codes have an axis for the groups.
    const Shape& in_groups = like.quantized()->parts.front().tensor.shape();
    weight.parts.front().tensor = reshape(weight.parts.front().tensor, in_groups);
  }
  for (QuantizedPart& part : weight.parts)
    if (role_of(part) == PartRole::WeightShape && shape != like.shape())
      part.tensor = weight_shape_part(shape);
  return {like.dtype(), shape, std::move(weight)};
}

Tensor with_global_scale_for(const Tensor& like, const ReductionPtr& magnitude) {
  Quantized weight = *like.quantized();
  const float range = code_range(CodeKind::E2M1, 4) * code_range(CodeKind::E4M3, 8);
  const bool divides = weight.format->encoding.global == GlobalScale::Divides;
  for (QuantizedPart& part : weight.parts)
    if (role_of(part) == PartRole::GlobalScale)
      part.tensor = {Dtype::F32, part.tensor.shape(),
                     scale_of_magnitude(magnitude, range, divides, Dtype::F32)};
  return {like.dtype(), like.shape(), std::move(weight)};
}

}  // namespace graftfs
