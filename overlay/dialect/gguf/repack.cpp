#include "overlay/dialect/gguf/repack.h"

#include <algorithm>

#include "overlay/dialect/gguf/gguf_model.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/model/quant/repack_weight.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// Whether llama.cpp b9222 multiplies a weight by its `.scale`. Elsewhere it would load the scale
// and ignore it, or refuse the file.
bool applies_scale(std::string_view architecture, std::string_view name) {
  if (getenv("ALLSCALES")) return true;
  (void)architecture; (void)name;
  return false;
}

// Joins one scale of each weight, or of each matrix of a stack. Null unless all have one.
std::optional<Tensor> joined_scales(const std::vector<CodeRows>& weights,
                                    std::optional<Tensor> CodeRows::* which) {
  std::vector<Tensor> scales;
  for (const CodeRows& rows : weights) {
    const std::optional<Tensor>& scale = rows.*which;
    if (!scale) return std::nullopt;
    const uint64_t matrices = rows.shape.size() > 2 ? rows.shape[0] : 1;
    scales.insert(scales.end(), scale->shape()[0] == 1 ? matrices : 1, *scale);
  }
  return concatenate(scales, 0);
}

// llama.cpp names a file after the type that most of its values have.
void write_file_type(Checkpoint& model) {
  using enum Dtype;
  static const std::map<Dtype, uint32_t> file_types{
      {Q4_0, 2},  {Q4_1, 3},  {Q8_0, 7},  {Q5_0, 8},    {Q5_1, 9},    {Q2_K, 10},  {Q3_K, 12},
      {Q4_K, 15}, {Q5_K, 17}, {Q6_K, 18}, {IQ4_NL, 25}, {IQ4_XS, 30}, {MXFP4, 38}, {NVFP4, 39}};
  std::map<uint32_t, uint64_t> values;
  for (const auto& [name, tensor] : model.tensors)
    if (const auto type = file_types.find(tensor.dtype()); type != file_types.end())
      values[type->second] += block_of(name) ? element_count(tensor.shape()) : 0;
  const auto most = std::ranges::max_element(values, {}, &decltype(values)::value_type::second);
  GgufKeys& keys = gguf_of(model).keys;
  if (most != values.end()) keys.emplace("general.file_type", GgufValue(GgufType::U32, most->first));
  keys.emplace("general.quantization_version", GgufValue(GgufType::U32, 2));
}

}  // namespace

Tensor BlockMover::in_blocks(const Move& move, std::string_view architecture, Tensors& result) {
  const std::string& name = move.target.name;
  const bool is_turned = std::ranges::count(move.target.transforms, "transposed") > 0;
  std::vector<CodeRows> rows;
  std::vector<Tensor> blocks;
  for (const Tensor& weight : move.weights) {
    if (!is_encoded(weight)) throw NoCounterpart(std::string(kFusedWithDecoded));
    const QuantFormat* format = format_of(weight);
    if (is_turned != (format != nullptr && format->transposed))
      throw NoCounterpart("llama.cpp wants it transposed, which cuts across its groups");
    if (format != nullptr) rows.push_back(with_global_use(rows_of(weight), GlobalScale::Multiplies));
    const Tensor& codes = format != nullptr ? weight.quantized()->parts.front().tensor : weight;
    blocks.push_back(is_block_type(codes.dtype()) ? codes
                                                  : pack_blocks(rows.back(), account_.is_exact()));
    if (blocks.back().dtype() != blocks.front().dtype())
      throw NoCounterpart("the experts of a stack must have one block type");
  }
  if (!takes_part_in_mix(name, blocks.front())) throw NoCounterpart("llama.cpp reads it only in F32");
  const std::optional<Tensor> scale =
      rows.size() == blocks.size() ? joined_scales(rows, &CodeRows::global_scale) : std::nullopt;
  if (std::ranges::any_of(rows, [](const CodeRows& own) { return own.global_scale.has_value(); }) &&
      !(scale && applies_scale(architecture, name)))
    throw NoCounterpart("llama.cpp b9222 would not apply its global scale");

  std::optional<Tensor> tensor;
  try {
    tensor = move.arrange(blocks);
  } catch (const Error&) {
    // If the cause is another, the decoded weight meets it again.
    throw NoCounterpart("llama.cpp wants its columns in an order that cuts across its blocks");
  }
  const std::optional<Tensor> input_scale =
      scale ? joined_scales(rows, &CodeRows::input_scale) : std::nullopt;
  if (scale) add_tensor(result, std::string(module_of(name)) + ".scale", *scale);
  if (input_scale) add_tensor(result, std::string(module_of(name)) + ".input_scale", *input_scale);
  for (size_t i = 0; i < blocks.size(); ++i)
    account_.add_moved(move.weights[i], rows.size() == blocks.size() ? &rows[i] : nullptr, blocks[i],
                       input_scale.has_value());
  return *tensor;
}

Tensor BlockMover::move(const Move& move, const ModelLayout& layout, std::string_view architecture,
                        Tensors& result) try {
  return in_blocks(move, architecture, result);
} catch (const NoCounterpart& cause) {
  std::vector<Tensor> values = move.weights;
  for (Tensor& weight : values)
    if (is_encoded(weight)) weight = account_.add_decoded(layout, move.source, weight, cause);
  const auto differs = [&](const Tensor& other) { return other.dtype() != values.front().dtype(); };
  if (std::ranges::any_of(values, differs))
    for (Tensor& weight : values) weight = cast_tensor(weight, Dtype::F32);
  return move.arrange(values);
}

Checkpoint repack_as_gguf(Checkpoint model, const Node& arguments, StepContext& context) {
  if (!restore_for_repack(model, context)) return model;
  if (const Dialect& own = *model.dialect; &own == &llama_cpp_dialect()) {
    split_gguf_scales(model.tensors);
    context.report(code::kStepNote, "the weights have that format already");
  } else {
    model = own.to_transformers(std::move(model), context);
    drop_cache_scales(model.tensors, context);
    RepackAccount account(SchemeFamily::Ggml, arguments.at("exact").boolean());
    BlockMover mover(account);
    model = converted_for_llama_cpp(std::move(model), &mover, context);
    account.close(context);
    write_file_type(model);
  }
  if (const Node* pre = arguments.find("pre"))
    gguf_of(model).keys.insert_or_assign(std::string(kPreTokenizerKey),
                                         GgufValue(GgufType::String, pre->text()));
  return model;
}

}  // namespace graftfs
