#include "overlay/model/quant/code_rows.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/buffer.h"
#include "base/text.h"
#include "codec/arithmetic.h"
#include "codec/repack.h"
#include "overlay/model/quant/forms.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/job.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

Shape with_columns(Shape shape, uint64_t columns) {
  shape.back() = columns;
  return shape;
}

CodeRows rows_of_blocks(const Tensor& blocks) {
  const Dtype type = blocks.dtype();
  const std::optional<Encoding> encoding = stream_encoding(type);
  if (!encoding) throw NoCounterpart("its groups or its table of values have no counterpart");
  const bool has_biases = encoding->kind == CodeKind::MlxAffine;
  const uint64_t units = element_count(blocks.shape()) / dtype_block(type);
  const auto output = [&](uint64_t bytes) { return JobOutput{units * bytes, bytes}; };
  std::vector outputs{output(dtype_block(type) * encoding->bits / 8)};
  outputs.resize(has_biases ? 3 : 2, output(dtype_block(type) / encoding->group_size *
                                            dtype_width(encoding->scale_dtype)));
  const auto kernel = [=](const Pass& pass) {
    return split_blocks(type, pass.in[0], pass.out[0], pass.out[1],
                        has_biases ? pass.out[2] : Bytes());
  };
  const auto parts = make_job({.label = fmt::format("unpack {}", dtype_name(type)),
                               .definition = "1",
                               .units = units,
                               .inputs = {{blocks.data(), dtype_width(type)}},
                               .outputs = outputs,
                               .kernel = kernel});
  const Shape grid = with_columns(blocks.shape(), blocks.shape().back() / encoding->group_size);
  CodeRows rows{blocks.shape(), *encoding, 1, parts[0], {encoding->scale_dtype, grid, parts[1]}};
  if (has_biases) rows.offsets.emplace(encoding->scale_dtype, grid, parts[2]);
  return rows;
}

// Adds `addend` to each code, and takes its group's zero point away if there are any.
DataPtr shifted_codes(const CodeRows& rows, const Tensor* zero_points, unsigned new_bits,
                      unsigned addend) {
  const unsigned bits = rows.encoding.bits;
  const uint64_t run = zero_points != nullptr ? rows.encoding.group_size : 8;
  if (rows.shape.back() % run != 0 || (zero_points != nullptr && run % 16 != 0))
    throw NoCounterpart("its groups or rows are too uneven to give its codes more bits");
  const uint64_t units = element_count(rows.shape) / run;
  const Dtype dtype = rows.encoding.scale_dtype;
  const auto kernel = [=](const Pass& pass) {
    const std::vector<float> zeros =
        pass.in.size() > 1 ? floats_in(dtype, pass.in[1]) : std::vector<float>(1);
    std::vector<uint8_t> addends(zeros.size());
    std::ranges::transform(zeros, addends.begin(), [&](float zero) {
      return static_cast<uint8_t>(static_cast<int>(addend) - static_cast<int>(zero));
    });
    shift_codes(pass.in[0], bits, addends, new_bits, pass.out[0]);
    return true;
  };
  JobSpec spec{.label = fmt::format("codes of {} bits", new_bits),
               .definition = fmt::format("1 {} {} {}", bits, addend, dtype_name(dtype)),
               .units = units,
               .inputs = {{rows.codes, run * bits / 8}},
               .outputs = {{units * run * new_bits / 8, run * new_bits / 8}},
               .kernel = kernel};
  if (zero_points != nullptr) spec.inputs.push_back({zero_points->data(), dtype_width(dtype)});
  return make_job(std::move(spec))[0];
}

// Repeats each value of `grid` for `across` columns and `down` rows, to fill a tensor of `shape`.
Tensor repeated(const Tensor& grid, Shape shape, uint64_t down, uint64_t across) {
  if (down == 1 && across == 1) return grid;
  const uint64_t width = dtype_width(grid.dtype()), rows = shape[shape.size() - 2],
                 columns = shape.back(), old_bytes = ceil_div(columns, across) * width;
  const auto kernel = [=](const Pass& pass) {
    Buffer shared(old_bytes);
    for (uint64_t done = 0; done < pass.count; ++done) {
      const uint64_t row = pass.first + done, within = row % rows;
      if (down > 1 && (done == 0 || within % down == 0))
        pass.job.inputs()[0].data->read(
            (row / rows * ceil_div(rows, down) + within / down) * old_bytes, shared.bytes());
      const std::byte* from = down > 1 ? shared.bytes().data() : &pass.in[0][done * old_bytes];
      std::byte* to = &pass.out[0][done * columns * width];
      for (uint64_t column = 0; column < columns; from += width)
        for (const uint64_t end = std::min(columns, column + across); column < end; ++column)
          to = width == 2 ? std::copy_n(from, 2, to) : std::copy_n(from, width, to);
    }
    return true;
  };
  const auto data = make_job({.label = "repeat",
                              .definition = fmt::format("1 {} {} {} {}", width, rows, down, across),
                              .units = element_count(shape) / columns,
                              .inputs = {{grid.data(), down > 1 ? 0 : old_bytes}},
                              .outputs = {{byte_size(grid.dtype(), shape), columns * width}},
                              .kernel = kernel});
  return {grid.dtype(), std::move(shape), data[0]};
}

// Computes each value of a tensor of `dtype` from those of `first` and `second` at its place.
Tensor combined(const std::string& label, const Tensor& first, const Tensor& second, Dtype dtype,
                const auto& combine) {
  const Dtype from = first.dtype();
  const auto kernel = [=](const Pass& pass) {
    std::vector<float> values = floats_in(from, pass.in[0]);
    std::ranges::transform(values, floats_in(from, pass.in[1]), values.begin(), combine);
    return narrow(values, dtype, pass.out[0]);
  };
  return {
      dtype, first.shape(),
      make_job({.label = label,
                .definition = fmt::format("1 {} {}", dtype_name(from), dtype_name(dtype)),
                .units = element_count(first.shape()),
                .inputs = {{first.data(), dtype_width(from)}, {second.data(), dtype_width(from)}},
                .outputs = {{byte_size(dtype, first.shape()), dtype_width(dtype)}},
                .kernel = kernel})[0]};
}

bool has_stream_of_codes(QuantMethod method) {
  using enum QuantMethod;
  return std::ranges::count(std::array{Undeclared, Mlx, CompressedTensors, Fp8, Mxfp4, ModelOpt},
                            method) > 0;
}

CodeRows rows_of_parts(const Tensor& weight) {
  const Quantized& parts = *weight.quantized();
  const QuantFormat& format = *parts.format;
  const Tensor* scales = find_part(parts, PartRole::Scales);
  if (!has_stream_of_codes(format.declaration->method) || scales == nullptr)
    throw NoCounterpart("its table of values or its blocks have no counterpart");
  CodeRows rows{weight.shape(),
                format.encoding,
                format.block_rows,
                parts.parts.front().tensor.data(),
                {format.encoding.scale_dtype, scales->shape(), scales->data()}};
  Encoding& encoding = rows.encoding;
  if (format.transposed) std::swap(rows.shape.back(), rows.shape[rows.shape.size() - 2]);
  if (encoding.group_size == 0) encoding.group_size = rows.shape.back();
  if (format.offsets != QuantFormat::Offsets::None) rows.offsets = offsets_like_scales(weight);
  if (format.offsets == QuantFormat::Offsets::PackedAlongRows)
    rows.packed_zero_points = *find_part(parts, PartRole::Offsets);
  if (encoding.global != GlobalScale::None)
    rows.global_scale = *find_part(parts, PartRole::GlobalScale);
  // Only a weight that was quantized in the order of its activations has an index to read here.
  if (const Tensor* index = find_part(parts, PartRole::GroupIndex);
      index != nullptr && !is_in_order(read_group_index(index->data_ref(), scales->shape().back()),
                                       encoding.group_size))
    throw NoCounterpart("its g_idx puts the groups out of order, which no other format describes");
  if (encoding.kind == CodeKind::Signed) {
    rows.codes = shifted_codes(rows, nullptr, 8, 128);
    encoding.kind = CodeKind::Offset;
  }
  return rows;
}

}  // namespace

const Tensor* find_input_scale(const Tensor& weight) {
  if (weight.quantized() == nullptr) return nullptr;
  for (const QuantizedPart& part : weight.quantized()->parts)
    if (is_one_of(part.suffix, {".input_scale", ".input_global_scale", ".activation_scale"}) &&
        is_plain_float(part.tensor.dtype()))
      return &part.tensor;
  return nullptr;
}

std::optional<SchemeFamily> scheme_family_of(const Tensor& weight) {
  const QuantFormat* format = format_of(weight);
  const QuantMethod method = format != nullptr ? format->declaration->method : QuantMethod::Ggml;
  const auto form = std::ranges::find(weight_forms(), method, &WeightForm::method);
  return form != weight_forms().end() ? form->schemes : std::nullopt;
}

CodeRows rows_of(const Tensor& weight) {
  if (const QuantFormat* format = format_of(weight); format != nullptr && !format->problem.empty())
    throw Error(format->problem);
  if (weight.shape().size() < 2 || element_count(weight.shape()) == 0)
    throw NoCounterpart("it is empty, or not a matrix");
  const Tensor& codes =
      weight.quantized() != nullptr ? weight.quantized()->parts[0].tensor : weight;
  CodeRows rows =
      is_block_type(codes.dtype()) ? rows_of_blocks(codes) : rows_of_parts(in_rows(weight));
  if (weight.quantized() != nullptr && is_block_type(codes.dtype())) {
    if (const Tensor* scale = find_part(*weight.quantized(), PartRole::Scales)) {
      rows.global_scale = *scale;
      rows.encoding.global = GlobalScale::Multiplies;
    }
  }
  if (const Tensor* scale = find_input_scale(weight)) rows.input_scale = *scale;
  return rows;
}

uint64_t even_group_size(const CodeRows& rows) {
  return std::gcd(rows.encoding.group_size, rows.shape.back());
}

CodeRows regrouped(CodeRows rows, uint64_t group_size) {
  const uint64_t groups = rows.shape.back() / group_size,
                 across = std::exchange(rows.encoding.group_size, group_size) / group_size;
  const uint64_t down = rows.block_rows != 0 ? rows.block_rows : rows.shape[rows.shape.size() - 2];
  const Shape grid = with_columns(rows.shape, groups);
  rows.scales = reshape(repeated(rows.scales, grid, down, across), grid);
  if (rows.offsets) rows.offsets = reshape(repeated(*rows.offsets, grid, down, across), grid);
  if (auto& packed = rows.packed_zero_points; packed && down == 1)
    packed = repeated(*packed, with_columns(packed->shape(), groups), 1, across);
  else
    packed.reset();
  rows.block_rows = 1;
  return rows;
}

CodeRows widened(CodeRows rows, unsigned bits) {
  const unsigned old = rows.encoding.bits;
  const bool folds = rows.has_zero_points();
  if (old + (folds ? 1 : 0) > bits)
    throw NoCounterpart(fmt::format("its codes and zero points need more than {} bits", bits));
  if (old == bits) return rows;
  if (folds) rows = regrouped(rows, even_group_size(rows));
  const unsigned addend =
      rows.encoding.kind == CodeKind::Offset ? (1U << (bits - 1)) - (1U << (old - 1)) : 0;
  rows.codes = shifted_codes(rows, folds ? &*rows.offsets : nullptr, bits, addend);
  rows.encoding.bits = bits;
  if (folds) rows.offsets = rows.packed_zero_points = std::nullopt;
  return rows;
}

CodeRows with_biases(CodeRows rows, Dtype dtype) {
  const auto half = static_cast<float>(1U << (rows.encoding.bits - 1));
  const Tensor scales = cast_tensor(rows.scales, dtype);
  if (rows.has_zero_points())
    rows.offsets =
        combined(fmt::format("biases of {} bits", rows.encoding.bits), rows.scales, *rows.offsets,
                 dtype, [half](float scale, float zero) { return -(half + zero) * scale; });
  else
    rows.offsets = rows.offsets ? cast_tensor(*rows.offsets, dtype) : scale_tensor(scales, -half);
  rows.scales = scales;
  rows.packed_zero_points.reset();
  rows.encoding.kind = CodeKind::MlxAffine;
  rows.encoding.scale_dtype = dtype;
  return rows;
}

CodeRows with_global_use(CodeRows rows, GlobalScale use) {
  const bool inverts =
      (rows.encoding.global == GlobalScale::Divides) != (use == GlobalScale::Divides);
  for (std::optional<Tensor>* scale : {&rows.global_scale, &rows.input_scale}) {
    if (!*scale) continue;
    const Tensor flat =
        reshape(cast_tensor(**scale, Dtype::F32), {element_count((*scale)->shape())});
    *scale = inverts ? combined("reciprocal", flat, flat, Dtype::F32,
                                [](float value, float) { return 1 / value; })
                     : flat;
  }
  rows.encoding.global = use;
  return rows;
}

}  // namespace graftfs
