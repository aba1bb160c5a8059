#include <algorithm>
#include <cstring>

#include "base/buffer.h"
#include "base/error.h"
#include "base/text.h"
#include "codec/arithmetic.h"
#include "codec/strided.h"
#include "overlay/model/quant/format.h"
#include "overlay/model/quant/forms.h"
#include "overlay/tensor/memo.h"

namespace graftfs {
namespace {

constexpr size_t kCodeInput = 0, kScaleInput = 1;
constexpr uint64_t kPackedZeroPointRows = 32;  // 32 rows fill whole words at any bit width.
constexpr uint64_t kTransposeTileRows = 64;
constexpr uint64_t kTransposePassBytes = 4 * kMiB;

// A stack of matrices, as the codes hold it.
struct CodeLayout {
  Encoding encoding;
  Dtype dtype;  // The decoded dtype.
  uint64_t matrices, rows, columns, block_rows;
  // These index the job's inputs, for the parts that only some formats have.
  std::optional<uint8_t> offset_input = {}, global_input = {}, shape_input = {}, index_input = {};

  uint64_t code_row_bytes() const { return columns * encoding.bits / 8; }
  uint64_t groups() const { return ceil_div(columns, encoding.group_size); }
  uint64_t scale_row_bytes() const { return groups() * dtype_width(encoding.scale_dtype); }
  uint64_t value_row_bytes() const { return columns * dtype_width(dtype); }
  uint64_t scale_row_of(uint64_t row) const {
    return row / rows * ceil_div(rows, block_rows) + row % rows / block_rows;
  }

  std::string definition() const {
    return fmt::format("decode 1 {} {} {} {} {} {} {} {} {} {}", static_cast<int>(encoding.kind),
                       encoding.bits, encoding.group_size, dtype_name(encoding.scale_dtype),
                       dtype_name(encoding.rounding), static_cast<int>(encoding.global),
                       dtype_name(dtype), rows, columns, block_rows);
  }
};

Buffer read_input(const Pass& pass, size_t input, uint64_t offset, uint64_t length) {
  Buffer buffer(length);
  pass.job.inputs()[input].data->read(offset, buffer.bytes());
  return buffer;
}

// Packed rows may end in padding, which no header shows.
void check_stored_shape(const Data& stored, uint64_t columns) {
  uint64_t stated = 0;
  stored.read(0, std::as_writable_bytes(std::span(&stated, 1)).first(stored.size()));
  if (stated != columns)
    fail("{} gives {} columns where the codes hold {}; graftfs does not decode padded rows",
         stored.origin(), stated, columns);
}

// Most indexes only say that the groups are in order, and are read once.
std::vector<uint32_t> scattered_groups(const CodeLayout& layout, const Pass& pass,
                                       const Memo<bool>& in_order) {
  if (!layout.index_input) return {};
  const Data& index = *pass.job.inputs()[*layout.index_input].data;
  const auto check = [&] {
    return is_in_order(read_group_index(index, layout.groups()), layout.encoding.group_size);
  };
  return in_order.get(check) ? std::vector<uint32_t>() : read_elements<uint32_t>(index);
}

bool decode_rows(const CodeLayout& layout, const Pass& pass, std::span<const uint32_t> group_of) {
  if (layout.shape_input)
    check_stored_shape(*pass.job.inputs()[*layout.shape_input].data, layout.columns);
  DecodeRun run{layout.columns, pass.in[kCodeInput], pass.in[kScaleInput], {}};
  run.group_of = group_of;
  if (layout.offset_input) run.offsets = pass.in[*layout.offset_input];
  if (layout.global_input)
    pass.job.inputs()[*layout.global_input].data->read(
        0, std::as_writable_bytes(std::span(&run.global_scale, 1)));
  if (layout.block_rows == 1) return decode(layout.encoding, run, layout.dtype, pass.out[0]);

  const uint64_t end = pass.first + pass.count, scale_bytes = layout.scale_row_bytes();
  for (uint64_t row = pass.first, count = 0; row < end; row += count) {
    const uint64_t within = row % layout.rows, done = row - pass.first;
    count =
        std::min({end - row, layout.rows - within, layout.block_rows - within % layout.block_rows});
    const uint64_t start = layout.scale_row_of(row) * scale_bytes;
    const Buffer scales = read_input(pass, kScaleInput, start, scale_bytes);
    const Buffer offsets =
        layout.offset_input ? read_input(pass, *layout.offset_input, start, scale_bytes) : Buffer();
    run.codes = pass.in[kCodeInput].subspan(done * layout.code_row_bytes(),
                                            count * layout.code_row_bytes());
    run.scales = scales.bytes();
    run.offsets = offsets.bytes();
    const uint64_t row_bytes = layout.value_row_bytes();
    if (!decode(layout.encoding, run, layout.dtype,
                pass.out[0].subspan(done * row_bytes, count * row_bytes)))
      return false;
  }
  return true;
}

// Reads the same range of bytes from each of some rows of an input.
Buffer read_columns(const Pass& pass, size_t input, ByteRange rows, uint64_t row_bytes,
                    ByteRange columns) {
  const Buffer whole = read_input(pass, input, rows.offset * row_bytes, rows.length * row_bytes);
  Buffer cut(rows.length * columns.length);
  for (uint64_t row = 0; row < rows.length; ++row)
    std::memcpy(&cut.bytes()[row * columns.length],
                &whole.bytes()[row * row_bytes + columns.offset], columns.length);
  return cut;
}

// Decodes some groups of every row of one matrix, into as many bands of rows of its transpose.
bool decode_bands(const CodeLayout& layout, const Pass& pass, uint64_t matrix, ByteRange groups,
                  Bytes out) {
  const uint64_t width = dtype_width(layout.dtype);
  const uint64_t columns = groups.length * layout.encoding.group_size;
  const uint64_t group_bytes = layout.code_row_bytes() / layout.groups();
  Buffer tile(kTransposeTileRows * columns * width);
  for (uint64_t row = 0; row < layout.rows; row += kTransposeTileRows) {
    const ByteRange rows{matrix * layout.rows + row,
                         std::min(kTransposeTileRows, layout.rows - row)};
    const Buffer codes = read_columns(pass, kCodeInput, rows, layout.code_row_bytes(),
                                      {groups.offset * group_bytes, groups.length * group_bytes});
    const Buffer scales = read_columns(pass, kScaleInput, rows, layout.groups(), groups);
    const Bytes values = tile.bytes().first(rows.length * columns * width);
    if (!decode(layout.encoding, {columns, codes.bytes(), scales.bytes(), {}}, layout.dtype,
                values))
      return false;
    copy_strided({{rows.length, columns * width, width}, {columns, width, layout.rows * width}},
                 width, values, out.subspan(row * width));
  }
  return true;
}

// A unit of work is one group of every row, which is a band of rows in the result.
bool decode_transposed(const CodeLayout& layout, const Pass& pass) {
  const uint64_t end = pass.first + pass.count, band_bytes = pass.job.outputs()[0].unit_bytes;
  for (uint64_t unit = pass.first, count = 0; unit < end; unit += count) {
    const uint64_t group = unit % layout.groups();
    count = std::min(end - unit, layout.groups() - group);
    if (!decode_bands(layout, pass, unit / layout.groups(), {group, count},
                      pass.out[0].subspan((unit - pass.first) * band_bytes)))
      return false;
  }
  return true;
}

// Reads whole rows of zero points from the 32-bit words that run down each column.
void unpack_zero_points(ConstBytes words, uint64_t columns, unsigned bits,
                        std::span<float> values) {
  for (uint64_t row = 0; row < values.size() / columns; ++row) {
    const uint64_t shift = row * bits % 32;
    const std::byte* low = &words[row * bits / 32 * columns * 4];
    const std::byte* high = shift + bits > 32 ? low + columns * 4 : low;
    for (uint64_t column = 0; column < columns; ++column) {
      uint32_t first = 0, second = 0;
      std::memcpy(&first, low + column * 4, 4);
      std::memcpy(&second, high + column * 4, 4);
      const auto field =
          static_cast<int>((first | uint64_t{second} << 32) >> shift & ((1U << bits) - 1));
      values[row * columns + column] = static_cast<float>(field - (1 << (bits - 1)));
    }
  }
}

// Every dtype of scales holds zero points exactly.
DataPtr widened_zero_points(const Tensor& stored, const Tensor& scales, unsigned bits,
                            uint64_t columns) {
  const bool packed = stored.dtype() == Dtype::I32;
  const uint64_t size = scales.data()->size();
  const uint64_t unit_bytes = kPackedZeroPointRows * columns * dtype_width(scales.dtype());
  const auto kernel = [packed, bits, columns, dtype = scales.dtype()](const Pass& pass) {
    std::vector<float> values(pass.out[0].size() / dtype_width(dtype));
    if (packed)
      unpack_zero_points(pass.in[0], columns, bits, values);
    else
      std::ranges::transform(pass.in[0], values.begin(), [](std::byte zero) {
        return static_cast<float>(std::to_integer<int8_t>(zero));
      });
    return narrow(values, dtype, pass.out[0]);
  };
  return make_job(
             {.label = "zero points",
              .definition =
                  fmt::format("1 {} {} {} {}", packed, bits, columns, dtype_name(scales.dtype())),
              .units = ceil_div(size, unit_bytes),
              .inputs = {{stored.data(), columns * (packed ? bits * 4 : kPackedZeroPointRows)}},
              .outputs = {{size, unit_bytes}},
              .kernel = kernel})
      .front();
}

std::vector<JobInput> decode_inputs(const Tensor& tensor, CodeLayout& layout) {
  const Quantized& weight = *tensor.quantized();
  const QuantFormat& format = *weight.format;
  const Tensor& scales = *find_part(weight, PartRole::Scales);
  const uint64_t scale_unit =
      layout.block_rows == 1 && !format.transposed ? layout.scale_row_bytes() : 0;
  std::vector<JobInput> inputs{
      {weight.parts.front().tensor.data(), format.transposed ? 0 : layout.code_row_bytes()},
      {scales.data(), scale_unit}};
  const auto add = [&](DataPtr data, uint64_t unit_bytes) {
    inputs.push_back({std::move(data), unit_bytes});
    return static_cast<uint8_t>(inputs.size() - 1);
  };
  if (format.offsets != QuantFormat::Offsets::None)
    layout.offset_input = add(offsets_like_scales(tensor).data(), scale_unit);
  if (const Tensor* index = find_part(weight, PartRole::GroupIndex))
    layout.index_input = add(index->data(), 0);
  if (layout.encoding.global != GlobalScale::None)
    layout.global_input = add(find_part(weight, PartRole::GlobalScale)->data(), 0);
  const Tensor* shape = find_part(weight, PartRole::WeightShape);
  if (shape != nullptr && shape->data()->size() != 0 && !shape->data()->traits().computed) {
    const uint64_t width = dtype_width(shape->dtype());
    layout.shape_input = add(slice(shape->data(), shape->data()->size() - width, width), 0);
  }
  return inputs;
}

}  // namespace

std::vector<uint32_t> read_group_index(const Data& index, uint64_t groups) {
  std::vector<uint32_t> group_of = read_elements<uint32_t>(index);
  const auto wrong =
      std::ranges::find_if(group_of, [&](uint32_t group) { return group >= groups; });
  if (wrong != group_of.end())
    fail("{} puts column {} in group {}, which is out of range for {}; the checkpoint is damaged",
         index.origin(), wrong - group_of.begin(), static_cast<int32_t>(*wrong),
         count_of(groups, "group"));
  return group_of;
}

bool is_in_order(std::span<const uint32_t> group_of, uint64_t group_size) {
  for (size_t column = 0; column < group_of.size(); ++column)
    if (group_of[column] != column / group_size) return false;
  return true;
}

Tensor offsets_like_scales(const Tensor& weight) {
  const Quantized& quantized = *weight.quantized();
  const Tensor& stored = *find_part(quantized, PartRole::Offsets);
  if (quantized.format->offsets == QuantFormat::Offsets::LikeScales) return stored;
  const Tensor& scales = *find_part(quantized, PartRole::Scales);
  const Encoding& encoding = quantized.format->encoding;
  const uint64_t groups =
      encoding.group_size != 0 ? ceil_div(weight.shape().back(), encoding.group_size) : 1;
  return {scales.dtype(), scales.shape(),
          widened_zero_points(stored, scales, encoding.bits, groups)};
}

Tensor decode_codes(const Tensor& weight, Dtype dtype) {
  const QuantFormat& format = *format_of(weight);
  const Shape& shape = weight.shape();
  const uint64_t size = byte_size(dtype, shape);
  if (size == 0) return {dtype, shape, zero_data(0)};

  CodeLayout layout{format.encoding, dtype, 0, shape[shape.size() - 2], shape.back(), 0};
  if (format.transposed) std::swap(layout.rows, layout.columns);
  layout.matrices = element_count(shape) / layout.rows / layout.columns;
  layout.block_rows = format.block_rows != 0 ? format.block_rows : layout.rows;
  if (layout.encoding.group_size == 0) layout.encoding.group_size = layout.columns;

  std::vector<JobInput> inputs = decode_inputs(weight, layout);
  JobSpec spec{.label = "dequantize " + format.name,
               .definition = layout.definition(),
               .units = layout.matrices * layout.rows,
               .inputs = std::move(inputs),
               .outputs = {{size, layout.value_row_bytes()}},
               .kernel = [layout, in_order = Memo<bool>()](const Pass& pass) {
                 return decode_rows(layout, pass, scattered_groups(layout, pass, in_order));
               }};
  if (layout.index_input) spec.definition += " indexed";
  if (format.transposed) {
    if (layout.code_row_bytes() > kMaxUnitBytes / kTransposeTileRows)
      fail("its rows of {} elements are too long to transpose", layout.columns);
    spec.definition += " transposed";
    spec.units = layout.matrices * layout.groups();
    spec.outputs[0].unit_bytes = size / spec.units;
    spec.kernel = [layout](const Pass& pass) { return decode_transposed(layout, pass); };
    spec.pass_bytes = kTransposePassBytes;
  }
  return {dtype, shape, make_job(std::move(spec)).front()};
}

}  // namespace graftfs
