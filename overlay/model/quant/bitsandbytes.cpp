// The weights of bitsandbytes: NF4 and FP4 in blocks that run on across rows, and 8-bit rows.

#include "codec/bitsandbytes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "base/text.h"
#include "codec/arithmetic.h"
#include "overlay/model/quant/forms.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/memo.h"
#include "overlay/tensor/reduction.h"

namespace graftfs {
namespace {

constexpr std::string_view kStatePrefix = "quant_state.bitsandbytes__";
constexpr uint64_t kMaxStateBytes = 4 * kKiB;
// A new quant_state has this much room for its nested_offset, which is not known when planning.
constexpr uint64_t kOffsetTextBytes = 32;
constexpr std::array<std::pair<std::string_view, Dtype>, 3> kStateDtypes{
    {{"bfloat16", Dtype::BF16}, {"float16", Dtype::F16}, {"float32", Dtype::F32}}};

// Returns what a part of a 4-bit weight is called after the name of the codes, as "absmax".
std::string_view word_of_part(const Quantized& weight, const QuantizedPart& part) {
  const size_t start = weight.parts.front().suffix.size() + 1;
  return std::string_view(part.suffix).substr(std::min(start, part.suffix.size()));
}

const QuantizedPart& part_called(const Quantized& weight, std::string_view word) {
  const auto found = std::ranges::find_if(weight.parts, [&](const QuantizedPart& part) {
    const std::string_view own = word_of_part(weight, part);
    return own == word || (word == "quant_state" && own.starts_with(kStatePrefix));
  });
  if (found == weight.parts.end()) fail("it has no {}", word);
  return *found;
}

DataPtr data_called(const Quantized& weight, std::string_view word) {
  return part_called(weight, word).tensor.data();
}

Json read_quant_state(const Data& state) {
  if (state.size() > kMaxStateBytes)
    fail("its quant_state is over the limit of {}", human_size(kMaxStateBytes));
  return parse_json(read_all(state), "its quant_state");
}

float nested_offset_in(const Json& state) {
  const Json& offset = value_at(state, "nested_offset");
  if (!offset.is_number() || !(std::abs(offset.get<double>()) <= std::numeric_limits<float>::max()))
    fail("its quant_state has no valid nested_offset");
  return offset.get<float>();
}

uint64_t block_size_in(const Json& state, const char* key) {
  const uint64_t size = count_in(value_at(state, key));
  if (size < 32 || size > 4096 || !std::has_single_bit(size))
    fail("its quant_state has no valid {}", key);
  return size;
}

Shape shape_in_state(const Json& state) {
  const Json& sides = value_at(state, "shape");
  Shape shape;
  for (const Json& side : sides) shape.push_back(count_in(side));
  if (!sides.is_array() || shape.empty() || shape.size() > kMaxRank ||
      std::ranges::count(shape, 0) != 0)
    fail("its quant_state has no valid shape");
  return shape;
}

Shape recognize_nibbles(QuantFormat& format, const Quantized& weight) {
  const QuantizedPart& state_part = part_called(weight, "quant_state");
  const Json state = read_quant_state(*state_part.tensor.data());
  const std::string type = text_at(state, "quant_type");
  if (type != word_of_part(weight, state_part).substr(kStatePrefix.size()))
    fail("its quant_state has the quant_type '{}', unlike its name", type);
  if (type != "nf4" && type != "fp4") fail("graftfs does not decode bitsandbytes' type '{}'", type);
  const auto* dtype = std::ranges::find(kStateDtypes, text_at(state, "dtype"),
                                        &std::pair<std::string_view, Dtype>::first);
  if (dtype == kStateDtypes.end()) fail("its quant_state has no valid dtype");
  format.encoding = {CodeKind::Table, 4, block_size_in(state, "blocksize"), Dtype::F32,
                     dtype->second};
  format.name = "bitsandbytes-" + type;

  Shape shape = shape_in_state(state);
  const uint64_t count = element_count(shape), blocks = ceil_div(count, format.encoding.group_size);
  if (const uint64_t size = weight.parts.front().tensor.data()->size(); size != ceil_div(count, 2))
    fail("its quant_state gives the shape {}, but it has {} of codes", shape_text(shape),
         count_of(size, "byte"));
  const auto expect = [&](std::string_view word, Dtype part_dtype, uint64_t length) {
    expect_part(part_called(weight, word).tensor, word, part_dtype, {length});
  };
  const bool is_nested = state.contains("nested_blocksize");
  expect("quant_map", Dtype::F32, 16);
  expect("absmax", is_nested ? Dtype::U8 : Dtype::F32, blocks);
  if (is_nested) {
    format.scales_per_scale = block_size_in(state, "nested_blocksize");
    nested_offset_in(state);
    if (text_at(state, "nested_dtype") != "float32")
      fail("its quant_state has no valid nested_dtype");
    expect("nested_quant_map", Dtype::F32, 256);
    expect("nested_absmax", Dtype::F32, ceil_div(blocks, format.scales_per_scale));
  }
  if (weight.parts.size() != (is_nested ? 6 : 4))
    fail("it has parts that its quant_state does not explain");
  return shape;
}

std::vector<float> read_quant_map(const Pass& pass, size_t input) {
  const Data& map = *pass.job.inputs()[input].data;
  std::vector<float> values = read_elements<float>(map);
  if (!std::ranges::all_of(values, [](float value) { return std::abs(value) <= 1; }))
    fail("{} has a value outside -1 to 1; the checkpoint is damaged", map.origin());
  return values;
}

// Returns the F32 magnitude of each block.
DataPtr block_magnitudes(const Quantized& weight) {
  DataPtr codes = data_called(weight, "absmax");
  const uint64_t unit = weight.format->scales_per_scale;
  if (unit == 0) return codes;
  const auto kernel = [unit, memo = Memo<float>()](const Pass& pass) {
    const std::vector<float> map = read_quant_map(pass, 2);
    const float offset =
        memo.get([&] { return nested_offset_in(read_quant_state(*pass.job.inputs()[3].data)); });
    for (size_t first = 0; first < pass.in[0].size(); first += unit) {
      float scale = 0;
      std::memcpy(&scale, &pass.in[1][first / unit * 4], 4);
      for (size_t i = first; i < std::min(first + unit, pass.in[0].size()); ++i) {
        const float magnitude = map[std::to_integer<size_t>(pass.in[0][i])] * scale + offset;
        std::memcpy(&pass.out[0][i * 4], &magnitude, 4);
      }
    }
    return true;
  };
  return make_job({.label = "nested absmax",
                   .definition = "1",
                   .units = ceil_div(codes->size(), unit),
                   .inputs = {{codes, unit},
                              {data_called(weight, "nested_absmax"), 4},
                              {data_called(weight, "nested_quant_map"), 0},
                              {data_called(weight, "quant_state"), 0}},
                   .outputs = {{codes->size() * 4, unit * 4}},
                   .kernel = kernel})
      .front();
}

Tensor decode_nibbles(const Tensor& tensor, Dtype dtype) {
  const Quantized& weight = *tensor.quantized();
  const Encoding encoding = weight.format->encoding;
  const uint64_t count = element_count(tensor.shape()), width = dtype_width(dtype);
  const auto kernel = [=](const Pass& pass) {
    const std::vector<float> table = read_quant_map(pass, 2);
    const DecodeRun run{.columns = pass.out[0].size() / width,
                        .codes = pass.in[0],
                        .scales = pass.in[1],
                        .table = table};
    return decode(encoding, run, dtype, pass.out[0]);
  };
  const auto outputs = make_job(
      {.label = "dequantize " + weight.format->name,
       .definition = fmt::format("1 {} {}", dtype_name(encoding.rounding), dtype_name(dtype)),
       .units = ceil_div(count, encoding.group_size),
       .inputs = {{weight.parts.front().tensor.data(), encoding.group_size / 2},
                  {block_magnitudes(weight), 4},
                  {data_called(weight, "quant_map"), 0}},
       .outputs = {{count * width, encoding.group_size * width}},
       .kernel = kernel});
  return {dtype, tensor.shape(), outputs[0]};
}

class MeanOfFloats final : public Reduction {
 public:
  // Its input is computed from 64 times as many values, so the parts are small.
  explicit MeanOfFloats(const DataPtr& values)
      : Reduction("mean 1", {{values, 256 * kKiB}}, sizeof(float)) {}

  void combine(Totals& totals, const Summary& next) const override {
    totals.resize(1);
    totals[0] += static_cast<double>(next[0]) + next[1];
  }

  std::vector<float> conclude(const Totals& totals) const override {
    return {static_cast<float>(totals[0] * sizeof(float) / static_cast<double>(input_bytes()))};
  }

 private:
  // Two floats carry the precision of the sum.
  Summary summarize_range(const Data& input, ByteRange range) const override {
    std::vector<float> values(range.length / sizeof(float));
    input.read(range.offset, std::as_writable_bytes(std::span(values)));
    const double sum = std::accumulate(values.begin(), values.end(), 0.0);
    return {static_cast<float>(sum), static_cast<float>(sum - static_cast<float>(sum))};
  }
};

float mean_of(const Pass& pass) {
  return pass.job.reductions().empty() ? 0 : pass.job.reductions()[0]->number();
}

// Returns the codes and the magnitudes of the values, less their mean if one is given.
std::vector<DataPtr> encode_with_map(const Tensor& values, const DataPtr& map, uint64_t block_size,
                                     std::vector<ReductionPtr> mean) {
  const Dtype dtype = values.dtype();
  const uint64_t count = element_count(values.shape()), blocks = ceil_div(count, block_size);
  const uint64_t per_byte = map->size() == 16 * sizeof(float) ? 2 : 1;
  const auto kernel = [=](const Pass& pass) {
    std::vector<float> wide = floats_in(dtype, pass.in[0]);
    if (const float offset = mean_of(pass); offset != 0)
      for (float& value : wide) value -= offset;
    return encode_by_table(wide, read_quant_map(pass, 1), block_size, pass.out[0], pass.out[1]);
  };
  return make_job({.label = "quantize as bitsandbytes",
                   .definition = fmt::format("1 {}", dtype_name(dtype)),
                   .units = blocks,
                   .inputs = {{float_data(values), block_size * dtype_width(dtype)}, {map, 0}},
                   .outputs = {{ceil_div(count, per_byte), block_size / per_byte}, {blocks * 4, 4}},
                   .kernel = kernel,
                   .reductions = std::move(mean)});
}

DataPtr written_quant_state(const QuantFormat& format, const Shape& shape,
                            const ReductionPtr& mean) {
  const std::string_view dtype = std::ranges::find(kStateDtypes, format.encoding.rounding,
                                                   &std::pair<std::string_view, Dtype>::second)
                                     ->first;
  std::string text =
      fmt::format(R"({{"quant_type": "{}", "blocksize": {}, "dtype": "{}", "shape": {})",
                  format.name.substr(format.name.find('-') + 1), format.encoding.group_size, dtype,
                  shape_text(shape));
  if (!mean) return inline_data(text + "}");
  text += fmt::format(R"(, "nested_blocksize": {}, "nested_dtype": "float32", "nested_offset": )",
                      format.scales_per_scale);
  const uint64_t size = text.size() + kOffsetTextBytes + 1;
  const auto kernel = [text](const Pass& pass) {
    const double offset = mean_of(pass);
    const std::string whole = fmt::format("{}{:<{}.16e}}}", text, offset, kOffsetTextBytes);
    std::memcpy(pass.out[0].data(), whole.data(), pass.out[0].size());
    return std::isfinite(offset);
  };
  return make_job({.label = "quant_state",
                   .definition = "1 " + text,
                   .units = 1,
                   .outputs = {{size, size}},
                   .kernel = kernel,
                   .reductions = {mean}})
      .front();
}

Tensor encode_nibbles(const Tensor& values, const Tensor& like) {
  Quantized weight = *like.quantized();
  const QuantFormat& format = *weight.format;
  const std::vector<DataPtr> blocks =
      encode_with_map(values, data_called(weight, "quant_map"), format.encoding.group_size, {});
  std::map<std::string_view, DataPtr> made{{"absmax", blocks[1]}};
  ReductionPtr mean;
  if (format.scales_per_scale != 0) {
    mean = std::make_shared<MeanOfFloats>(blocks[1]);
    const std::vector<DataPtr> nested =
        encode_with_map({Dtype::F32, {blocks[1]->size() / 4}, blocks[1]},
                        data_called(weight, "nested_quant_map"), format.scales_per_scale, {mean});
    made = {{"absmax", nested[0]}, {"nested_absmax", nested[1]}};
  }
  made[word_of_part(weight, part_called(weight, "quant_state"))] =
      written_quant_state(format, values.shape(), mean);
  for (QuantizedPart& part : weight.parts)
    if (const auto own = made.find(word_of_part(weight, part)); own != made.end())
      part.tensor = {part.tensor.dtype(),
                     {own->second->size() / dtype_width(part.tensor.dtype())},
                     own->second};

  Tensor& codes = weight.parts.front().tensor;
  const uint64_t width = dtype_width(codes.dtype());
  if (blocks[0]->size() % width != 0)
    fail("its shape {} does not fill whole elements of {}; `skip` it", shape_text(values.shape()),
         dtype_name(codes.dtype()));
  codes = {codes.dtype(), {blocks[0]->size() / width, 1}, blocks[0]};
  return {like.dtype(), values.shape(), std::move(weight)};
}

Shape recognize_bytes(QuantFormat& format, const Quantized& weight) {
  const Tensor &codes = weight.parts.front().tensor, &scales = *find_part(weight, PartRole::Scales);
  if (codes.dtype() != Dtype::I8 || codes.shape().size() != 2)
    fail("it has an SCB, but its codes are {} {}", dtype_name(codes.dtype()),
         shape_text(codes.shape()));
  expect_part(scales, "SCB", is_plain_float(scales.dtype()) ? scales.dtype() : Dtype::F32,
              {codes.shape()[0]});
  for (const QuantizedPart& part : weight.parts)
    if (!is_one_of(part.suffix, {".weight", ".SCB", ".weight_format"}))
      fail("graftfs does not decode bitsandbytes with a part called {}", part.suffix);
  format.encoding = {CodeKind::Over127, 8, 0, scales.dtype(), Dtype::F32};
  format.name = "bitsandbytes-int8";
  return codes.shape();
}

// Early releases saved the codes in the tiles of a GPU, and said so in `weight_format`.
Tensor decode_bytes(const Tensor& tensor, Dtype dtype) {
  Quantized weight = *tensor.quantized();
  const auto order = std::ranges::find(weight.parts, ".weight_format", &QuantizedPart::suffix);
  const auto check = [](const Data& stored) {
    if (stored.size() > sizeof(uint64_t) ||
        read_all(stored).find_first_not_of('\0') != std::string::npos)
      fail("{} says that the codes are not in rows; graftfs does not decode that weight_format",
           stored.origin());
  };
  if (order != weight.parts.end()) {
    Tensor& scales = std::ranges::find(weight.parts, PartRole::Scales, role_of)->tensor;
    scales = {scales.dtype(), scales.shape(),
              checked_by(scales.data(), order->tensor.data(), "in rows 1", check)};
  }
  return decode_codes({tensor.dtype(), tensor.shape(), std::move(weight)}, dtype);
}

Tensor encode_bytes(const Tensor& values, const Tensor& like) {
  const Shape& shape = values.shape();
  if (shape.size() != 2)
    fail("its shape {} does not fit bitsandbytes-int8; `skip` it", shape_text(shape));
  const uint64_t rows = shape[0], columns = shape[1];
  const auto kernel = [columns](const Pass& pass) {
    return encode_over_127(floats_in(Dtype::F16, pass.in[0]), columns, pass.out[0], pass.out[1]);
  };
  // The library rounds a weight to F16 first.
  const auto outputs = make_job({.label = "quantize as bitsandbytes-int8",
                                 .definition = "1",
                                 .units = rows,
                                 .inputs = {{cast_tensor(values, Dtype::F16).data(), columns * 2}},
                                 .outputs = {{rows * columns, columns}, {rows * 4, 4}},
                                 .kernel = kernel});
  Quantized weight = *like.quantized();
  for (auto& [suffix, part] : weight.parts) {
    if (suffix == ".weight") part = {Dtype::I8, shape, outputs[0]};
    if (suffix == ".SCB") part = cast_tensor({Dtype::F32, {rows}, outputs[1]}, part.dtype());
  }
  return {like.dtype(), shape, std::move(weight)};
}

bool has_nibbles(const Tensor& weight) {
  return format_of(weight)->encoding.kind == CodeKind::Table;
}

}  // namespace

Shape recognize_bitsandbytes(QuantFormat& format, const Quantized& weight) {
  const bool has_bytes = std::ranges::count(weight.parts, ".SCB", &QuantizedPart::suffix) != 0;
  if (!has_bytes && format.declaration->setting("load_in_8bit") == true) fail("it has no SCB");
  return has_bytes ? recognize_bytes(format, weight) : recognize_nibbles(format, weight);
}

Tensor decode_bitsandbytes(const Tensor& weight, Dtype dtype) {
  return has_nibbles(weight) ? decode_nibbles(weight, dtype) : decode_bytes(weight, dtype);
}

Tensor encode_bitsandbytes(const Tensor& values, const Tensor& like) {
  if (element_count(values.shape()) == 0) fail("it has no elements; `skip` it");
  return has_nibbles(like) ? encode_nibbles(values, like) : encode_bytes(values, like);
}

}  // namespace graftfs
