// GPTQ, AWQ and AutoRound store a weight's transpose. Each is turned into the rows of
// compressed-tensors, where it is decoded and encoded, and back.

#include <bit>
#include <cstring>
#include <mutex>
#include <tuple>

#include "base/error.h"
#include "base/text.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/quant/zero_points.h"
#include "overlay/tensor/memo.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

bool is_symmetric(const QuantFormat& format) {
  return value_at(format.settings->json, "sym") == true;
}

bool has_activation_order(const QuantFormat& format) {
  return value_at(format.settings->json, "desc_act") == true;
}

bool is_awq(const QuantFormat& format) { return format.declaration->layout == ColumnLayout::Awq; }

uint64_t group_size_of(const QuantFormat& format, uint64_t columns) {
  return format.encoding.group_size != 0 ? format.encoding.group_size : columns;
}

const Shape& matrix_shape(const Tensor& part, std::string_view what) {
  if (part.shape().size() != 2 || element_count(part.shape()) == 0)
    fail("its {} has the shape {}, which is not that of a matrix", what, shape_text(part.shape()));
  return part.shape();
}

// Rules may name modules as only a loader does, so where there are any, the shapes have the say.
void settle_by_shapes(QuantFormat& format, const char* key, const Json& value) {
  const Declaration& declaration = *format.declaration;
  const Json& declared = value_at(format.settings->json, key);
  if (declared == value) return;
  if (!declared.is_null() &&
      declaration.setting(ModuleOverrides::key_in_config(declaration.method)).empty())
    fail("the shapes of its parts give it {} {}, but the config says {}", key, value.dump(),
         declared.dump());
  format.settings = column_settings(format.settings->json, {{key, value}});
}

unsigned read_column_bits(QuantFormat& format, const Tensor& packed, std::string_view what,
                          uint64_t rows) {
  const uint64_t row_bits = matrix_shape(packed, what)[1] * 32, bits = row_bits / rows;
  if (row_bits % rows != 0)
    fail("its {} has the shape {}, which does not fit {} outputs", what, shape_text(packed.shape()),
         rows);
  if (bits != 4 && (is_awq(format) || (bits != 2 && bits != 3 && bits != 8)))
    fail("graftfs does not decode {} of {} bits", format.declaration->name, bits);
  settle_by_shapes(format, "bits", bits);
  return static_cast<unsigned>(bits);
}

// Returns 0 for the whole row.
uint64_t read_group_size(QuantFormat& format, uint64_t columns, uint64_t groups) {
  const Json& declared = value_at(format.settings->json, "group_size");
  const uint64_t size = declared == -1 ? columns : count_in(declared);
  if (size != 0 && ceil_div(columns, size) == groups)
    return size > columns || declared == -1 ? 0 : size;
  const uint64_t likely = std::bit_ceil(ceil_div(columns, groups));
  if (ceil_div(columns, likely) != groups)
    fail("its scales have {} groups, which does not fit {} inputs", groups, columns);
  settle_by_shapes(format, "group_size", groups == 1 ? Json(-1) : Json(likely));
  return groups == 1 ? 0 : likely;
}

Declaration declare_rows(unsigned bits, uint64_t group_size, bool has_zeros) {
  Declaration declaration = declare_compressed_tensors(
      {"w4a16", SchemeFamily::CompressedTensors, bits, group_size, false});
  Json group = declaration.config["config_groups"].front();
  Json& weights = group["weights"];
  if (group_size == 0) weights.update({{"strategy", "channel"}, {"group_size", nullptr}});
  if (has_zeros) weights.update({{"symmetric", false}, {"zp_dtype", "torch.int8"}});
  declaration.config["config_groups"] = {
      {fmt::format("W{}A16{}", bits, has_zeros ? "_ASYM" : ""), group}};
  return declaration;
}

// The result is recognized like a stored weight, so that it decodes as its export would.
Tensor join_rows(const Encoding& encoding, bool has_zeros, std::vector<QuantizedPart> parts) {
  static std::mutex mutex;
  static auto& recognizers = *new std::map<std::tuple<unsigned, uint64_t, bool>, Recognizer>;
  const std::tuple key(encoding.bits, encoding.group_size, has_zeros);
  const std::lock_guard lock(mutex);
  auto found = recognizers.find(key);
  if (found == recognizers.end())
    found = recognizers.emplace(key, std::apply(declare_rows, key)).first;
  return found->second.join("", std::move(parts));
}

Tensor transpose_matrix(const Tensor& matrix) { return permute(matrix, {1, 0}); }

// Takes and returns words of the shape [rows / 8, 8, columns / 8].
Tensor transposed_nibbles(const Tensor& words, Towards towards) {
  const uint64_t run_words = words.shape()[2], unit_bytes = 8 * run_words * 4;
  const auto kernel = [=](const Pass& pass) {
    transpose_nibbles(pass.in[0], run_words, towards, pass.out[0]);
    return true;
  };
  const auto outputs = make_job({.label = "transpose nibbles",
                                 .definition = fmt::format("1 {}", static_cast<int>(towards)),
                                 .units = words.shape()[0],
                                 .inputs = {{words.data(), unit_bytes}},
                                 .outputs = {{words.data()->size(), unit_bytes}},
                                 .kernel = kernel});
  return {Dtype::I32, words.shape(), outputs[0]};
}

Tensor codes_in_rows(const QuantFormat& format, const Tensor& codes) {
  if (!is_awq(format)) return transpose_matrix(codes);
  const uint64_t run_words = codes.shape()[0] / 8, bands = codes.shape()[1];
  const Tensor runs = permute(reshape(codes, {run_words, 8, bands}), {2, 1, 0});
  return reshape(transposed_nibbles(runs, Towards::Rows), {bands * 8, run_words});
}

Tensor codes_in_columns(const QuantFormat& format, const Tensor& codes) {
  if (!is_awq(format)) return transpose_matrix(codes);
  const uint64_t bands = codes.shape()[0] / 8, run_words = codes.shape()[1];
  const Tensor runs = transposed_nibbles(reshape(codes, {bands, 8, run_words}), Towards::Awq);
  return reshape(permute(runs, {2, 1, 0}), {run_words * 8, bands});
}

Tensor groups_in_order(uint64_t columns, uint64_t group_size) {
  const auto kernel = [group_size](const Pass& pass) {
    for (uint64_t i = 0; i < pass.count; ++i) {
      const auto group = static_cast<uint32_t>((pass.first + i) / group_size);
      std::memcpy(&pass.out[0][i * sizeof group], &group, sizeof group);
    }
    return true;
  };
  const auto outputs = make_job({.label = "groups in order",
                                 .definition = fmt::format("1 {}", group_size),
                                 .units = columns,
                                 .outputs = {{columns * 4, 4}},
                                 .kernel = kernel});
  return {Dtype::I32, {columns}, outputs[0]};
}

DataPtr checked_in_order(DataPtr scales, const Tensor& index, uint64_t group_size) {
  const auto check = [group_size](const Data& stored) {
    if (!is_in_order(read_group_index(stored, ceil_div(stored.size() / 4, group_size)), group_size))
      fail(
          "{} has its groups out of order, although the config does not say desc_act, and only "
          "decoding can follow them; use `dequantize`, and `quantize` with a scheme",
          stored.origin());
  };
  return checked_by(std::move(scales), index.data(), fmt::format("in order 1 {}", group_size),
                    check);
}

// What the config claims of a weight's zero points and g_idx lets its rows do without them.
enum class Claims : uint8_t { Ignored, Checked, Assumed };

Tensor rows_of_columns(const Tensor& weight, Claims claims) {
  const Quantized& stored = *weight.quantized();
  const QuantFormat& format = *stored.format;
  const Tensor *zeros = find_part(stored, PartRole::Offsets),
               *index = find_part(stored, PartRole::GroupIndex);
  const ZeroCoding coding{format.declaration->layout, format.encoding.bits};
  const uint64_t columns = weight.shape()[1], group_size = group_size_of(format, columns);
  const bool has_zeros = zeros != nullptr && (claims == Claims::Ignored || !is_symmetric(format));
  const bool has_index =
      index != nullptr &&
      (claims == Claims::Ignored || (has_activation_order(format) && group_size < columns));

  const Tensor scales = transpose_matrix(*find_part(stored, PartRole::Scales));
  DataPtr checked = scales.data();
  if (claims == Claims::Checked && zeros != nullptr && !has_zeros)
    checked = checked_symmetric(std::move(checked), *zeros, coding);
  if (claims == Claims::Checked && index != nullptr && !has_index)
    checked = checked_in_order(std::move(checked), *index, group_size);

  std::vector<QuantizedPart> parts{
      {".weight_packed", codes_in_rows(format, stored.parts.front().tensor)},
      {".weight_scale", {scales.dtype(), scales.shape(), checked}}};
  if (claims != Claims::Ignored)
    parts.push_back({".weight_shape", weight_shape_part(weight.shape())});
  if (has_zeros)
    parts.push_back({".weight_zero_point",
                     transpose_matrix(plain_zeros(*zeros, coding, is_symmetric(format)))});
  if (has_index) parts.push_back({".weight_g_idx", *index});
  return join_rows(format.encoding, has_zeros, std::move(parts));
}

}  // namespace

Shape recognize_columns(QuantFormat& format, const Quantized& weight) {
  if (format.settings->json.is_null())
    format.settings = default_column_settings(*format.declaration);
  if (const std::string feature = text_at(format.settings->json, "unknown"); !feature.empty())
    fail("graftfs does not decode {} with {}", format.declaration->name, feature);
  for (const QuantizedPart& part : weight.parts)
    if (!is_one_of(part.suffix, {".qweight", ".scales", ".qzeros", ".g_idx"}))
      fail("graftfs does not decode {} with a part called {}", format.declaration->name,
           part.suffix);

  const Tensor &codes = weight.parts.front().tensor,
               &scales = needed_part(weight, PartRole::Scales, "scales");
  if (!is_plain_float(scales.dtype())) fail("its scales are {}", dtype_name(scales.dtype()));
  const uint64_t groups = matrix_shape(scales, "scales")[0], rows = scales.shape()[1];
  const bool needs_zeros = !is_awq(format) || !is_symmetric(format);
  const Tensor* zeros = needs_zeros ? &needed_part(weight, PartRole::Offsets, "qzeros")
                                    : find_part(weight, PartRole::Offsets);
  const unsigned bits = is_awq(format) ? read_column_bits(format, codes, "qweight", rows)
                                       : read_column_bits(format, *zeros, "qzeros", rows);
  const uint64_t height = matrix_shape(codes, "qweight")[0];
  const uint64_t columns = is_awq(format) ? height : height * 32 / bits;
  if (columns * bits % 32 != 0)
    fail("its qweight has the shape {}, which is no whole number of words for each output",
         shape_text(codes.shape()));
  expect_part(codes, "qweight", Dtype::I32, {height, is_awq(format) ? rows / 8 : rows});
  if (zeros != nullptr) expect_part(*zeros, "qzeros", Dtype::I32, {groups, rows * bits / 32});
  if (const Tensor* index = find_part(weight, PartRole::GroupIndex))
    expect_part(*index, "g_idx", Dtype::I32, {columns});
  else if (has_activation_order(format) && groups > 1 &&
           format.declaration->setting("static_groups") != true)
    fail("it has no g_idx, which desc_act needs");

  format.encoding = {CodeKind::Offset, bits, read_group_size(format, columns, groups),
                     scales.dtype(), scales.dtype()};
  format.name = fmt::format("{}-int{}", format.declaration->name, bits);
  return {rows, columns};
}

Tensor in_rows(const Tensor& weight) {
  const QuantFormat* format = format_of(weight);
  if (format == nullptr || !format->problem.empty() ||
      format->declaration->layout == ColumnLayout::None)
    return weight;
  return rows_of_columns(weight, Claims::Checked);
}

Tensor decode_columns(const Tensor& weight, Dtype dtype) {
  return decode_codes(rows_of_columns(weight, Claims::Ignored), dtype);
}

Tensor encode_columns(const Tensor& values, const Tensor& like) {
  Quantized weight = *like.quantized();
  const QuantFormat& format = *weight.format;
  const Shape& shape = values.shape();
  const ZeroCoding coding{format.declaration->layout, format.encoding.bits};
  if (shape.size() != 2 || shape[0] * coding.bits % 32 != 0)
    fail("its shape {} does not fit {}; `skip` it", shape_text(shape), format.name);
  const Tensor encoded = encode_codes(values, rows_of_columns(like, Claims::Assumed));
  const Quantized& rows = *encoded.quantized();
  const uint64_t group_size = group_size_of(format, shape[1]);
  for (QuantizedPart& part : weight.parts) {
    const PartRole role = role_of(part);
    const Tensor* made = find_part(rows, role);
    if (role == PartRole::Codes)
      part.tensor = codes_in_columns(format, *made);
    else if (role == PartRole::Scales)
      part.tensor = transpose_matrix(*made);
    else if (role == PartRole::Offsets && made != nullptr)
      part.tensor = coded_zeros(transpose_matrix(*made), coding);
    else if (role == PartRole::Offsets)
      part.tensor =
          symmetric_zeros({ceil_div(shape[1], group_size), shape[0] * coding.bits / 32}, coding);
    else if (made == nullptr)
      part.tensor = groups_in_order(shape[1], group_size);
  }
  return {like.dtype(), shape, std::move(weight)};
}

}  // namespace graftfs
