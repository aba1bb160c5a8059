#include "overlay/model/quant/forms.h"

#include <algorithm>

#include "base/error.h"
#include "codec/ggml.h"

namespace graftfs {
namespace {

// These bound the work for each weight. Real models stay far below both.
constexpr size_t kMaxSharedFormats = 64;
constexpr size_t kMaxGroupsTried = 8;

// FP8 is the one form whose weights can be told without a declaration.
const WeightForm& form_of(QuantMethod method) {
  return *std::ranges::find(weight_forms(),
                            method == QuantMethod::Undeclared ? QuantMethod::Fp8 : method,
                            &WeightForm::method);
}

struct Recognized {
  QuantFormat format;
  Shape shape;
};

Recognized recognize_weight(const std::shared_ptr<const Declaration>& declaration,
                            const SettingsPtr& settings, const Quantized& weight) {
  static const auto no_settings = std::make_shared<const QuantSettings>();
  Recognized result;
  QuantFormat& format = result.format;
  format.declaration = declaration;
  format.settings = settings ? settings : no_settings;
  // FP8 with one scale, or one for each row, can only mean one thing.
  const Tensor* scales = find_part(weight, PartRole::Scales);
  const bool plain_fp8 = weight.parts.front().tensor.dtype() == Dtype::F8_E4M3 &&
                         scales != nullptr &&
                         (scales->shape().empty() || scales->shape().back() == 1);
  if (declaration->method == QuantMethod::Undeclared && !plain_fp8) {
    format.problem = "its source has no config.json that says how it is quantized";
  } else if (form_of(declaration->method).recognize == nullptr) {
    format.problem = fmt::format("graftfs does not decode {}", declaration->name);
  } else {
    try {
      result.shape = form_of(declaration->method).recognize(format, weight);
      return result;
    } catch (const Error& error) {
      format.problem = error.what();
    }
  }
  format.name = declaration->name.empty() ? "quantized" : declaration->name;
  result.shape = weight.parts.front().tensor.shape();
  return result;
}

}  // namespace

const std::vector<WeightForm>& weight_forms() {
  using enum PartRole;
  static const decltype(WeightForm::parts) by_columns{
      {".qweight", Codes}, {".scales", Scales}, {".qzeros", Offsets}, {".g_idx", GroupIndex}};
  static const std::vector<WeightForm> forms{
      {QuantMethod::CompressedTensors,
       "compressed-tensors",
       {{".weight", Codes},
        {".weight_packed", Codes},
        {".weight_scale", Scales},
        {".weight_zero_point", Offsets},
        {".weight_global_scale", GlobalScale},
        {".weight_g_idx", GroupIndex},
        {".weight_shape", WeightShape},
        {".input_scale", Other},
        {".input_zero_point", Other},
        {".input_global_scale", Other},
        {".output_scale", Other},
        {".output_zero_point", Other}},
       recognize_compressed_tensors,
       decode_codes,
       encode_codes,
       SchemeFamily::CompressedTensors,
       declare_compressed_tensors},
      {QuantMethod::Mlx,
       "",
       {{".weight", Codes}, {".scales", Scales}, {".biases", Offsets}, {".global_scale", Other}},
       recognize_mlx,
       decode_codes,
       encode_mlx,
       SchemeFamily::Mlx,
       declare_mlx},
      {QuantMethod::Fp8,
       "fp8",
       {{".weight", Codes},
        {"", Codes},
        {".weight_scale_inv", Scales},
        {".scale", Scales},
        {"_scale_inv", Scales},
        {".activation_scale", Other},
        {".input_scale_ub", Other}},
       recognize_fp8,
       decode_codes,
       encode_codes},
      {QuantMethod::Mxfp4,
       "mxfp4",
       {{"_blocks", Codes}, {"_scales", Scales}},
       recognize_blocks,
       decode_codes,
       encode_codes},
      {QuantMethod::ModelOpt,
       "modelopt",
       {{".weight", Codes},
        {".weight_scale", Scales},
        {".weight_scale_2", GlobalScale},
        {".pre_quant_scale", Other}},
       recognize_modelopt,
       decode_codes,
       encode_codes},
      {QuantMethod::Ggml, "", {}, nullptr, decode_ggml, encode_ggml_like, SchemeFamily::Ggml},
      {QuantMethod::Gptq, "gptq", by_columns, recognize_columns, decode_columns, encode_columns},
      {QuantMethod::Awq, "awq", by_columns, recognize_columns, decode_columns, encode_columns},
      {QuantMethod::AutoRound, "auto-round", by_columns, recognize_columns, decode_columns,
       encode_columns},
      // The parts of 4-bit weights extend the name of the codes.
      {QuantMethod::Bitsandbytes,
       "bitsandbytes",
       {{".weight", Codes}, {".SCB", Scales}},
       recognize_bitsandbytes,
       decode_bitsandbytes,
       encode_bitsandbytes},
      // The weights of any other method can only be moved.
      {QuantMethod::Other, "", {}}};
  return forms;
}

std::optional<PartRole> role_of_suffix(std::string_view suffix) {
  for (const WeightForm& form : weight_forms())
    for (const auto& [known, role] : form.parts)
      if (known == suffix) return role;
  return std::nullopt;
}

bool can_decode(const Tensor& weight) {
  if (is_block_type(weight.dtype())) return can_decode_blocks(weight.dtype());
  return weight.quantized() != nullptr && weight.quantized()->format->problem.empty();
}

void refuse_undecodable(std::string_view name, const Tensor& weight) {
  if (const QuantFormat* format = format_of(weight); format != nullptr && !format->problem.empty())
    fail("{} is quantized, and can only be moved whole since {}; start from the unquantized model",
         name, format->problem);
}

Tensor decode(const Tensor& weight, Dtype dtype) {
  if (is_block_type(weight.dtype())) return form_of(QuantMethod::Ggml).decode(weight, dtype);
  const QuantFormat* format = format_of(weight);
  if (format == nullptr) return weight;
  if (!format->problem.empty()) throw Error(format->problem);
  return form_of(format->declaration->method).decode(weight, dtype);
}

Tensor encode_like(const Tensor& values, const Tensor& like) {
  const QuantFormat* format = format_of(like);
  return form_of(format != nullptr ? format->declaration->method : QuantMethod::Ggml)
      .encode(values, like);
}

Recognizer::Recognizer(Declaration declaration)
    : declaration_(std::make_shared<const Declaration>(std::move(declaration))),
      settings_(*declaration_) {}

Tensor Recognizer::join(std::string_view module, std::vector<QuantizedPart> parts) {
  Quantized weight{nullptr, std::move(parts)};
  Recognized found = recognize_weight(declaration_, settings_.find(module), weight);
  // Targets may use a loader's names for modules, or expressions that only Python reads.
  if (!found.format.problem.empty() && settings_.groups().size() <= kMaxGroupsTried) {
    std::vector<Recognized> fitting;
    for (const ConfigGroup& group : settings_.groups())
      if (Recognized tried = recognize_weight(declaration_, group.settings, weight);
          tried.format.problem.empty())
        fitting.push_back(std::move(tried));
    if (fitting.size() == 1) found = std::move(fitting.front());
  }

  Dtype dtype = weight.parts.front().tensor.dtype();
  if (const Encoding& encoding = found.format.encoding; found.format.problem.empty()) {
    // Only these methods keep the dtype of the weight that was quantized.
    const bool tells_dtype = method() == QuantMethod::Mlx ||
                             method() == QuantMethod::CompressedTensors ||
                             lists_only_exceptions(method());
    dtype = tells_dtype ? encoding.rounding : Dtype::BF16;
  }
  weight.format = shared(std::move(found.format));
  return {dtype, std::move(found.shape), std::move(weight)};
}

std::shared_ptr<const QuantFormat> Recognizer::shared(QuantFormat format) {
  const auto known = std::ranges::find_if(
      formats_, [&](const auto& other) { return same_format(*other, format); });
  if (known != formats_.end()) return *known;
  auto made = std::make_shared<const QuantFormat>(std::move(format));
  if (formats_.size() < kMaxSharedFormats) formats_.push_back(made);
  return made;
}

}  // namespace graftfs
