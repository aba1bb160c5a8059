// A weight of GGUF has its scales as tensors of their own. They are joined to it only to decode it,
// and stay joined in the form that the model remembers.

#include <algorithm>

#include "overlay/dialect/gguf/companions.h"
#include "overlay/model/quant/format.h"

namespace graftfs {
namespace {

std::shared_ptr<const QuantFormat> joined_format(Dtype dtype) {
  static const auto declaration =
      std::make_shared<const Declaration>(Declaration{QuantMethod::Ggml, "GGUF"});
  static const auto settings = std::make_shared<const QuantSettings>();
  return std::make_shared<const QuantFormat>(
      QuantFormat{declaration, settings, std::string(dtype_name(dtype))});
}

}  // namespace

bool holds_gguf_codes(const Tensor& tensor) {
  return is_plain(tensor) && (is_block_type(tensor.dtype()) || tensor.dtype() == Dtype::F8_E4M3);
}

bool has_joined_scales(const Tensor& tensor) {
  const QuantFormat* format = format_of(tensor);
  return format != nullptr && format->declaration->method == QuantMethod::Ggml;
}

void join_gguf_scales(Tensors& tensors, const std::string& name) {
  Tensor& weight = tensors.at(name);
  if (!is_plain(weight) || weight.shape().size() < 2) return;
  const Names endings = name.ends_with(".weight") ? scale_endings(tensors, name) : Names();
  if (endings.empty() && is_block_type(weight.dtype())) return;
  // llama-quantize leaves a scale in place, also beside floats.
  if (!holds_gguf_codes(weight) &&
      !(is_plain_float(weight.dtype()) && std::ranges::count(endings, ".scale") > 0))
    return;
  Quantized joined{joined_format(weight.dtype()), {{".weight", weight}}};
  for (const std::string& ending : endings)
    joined.parts.push_back(
        {ending, tensors.extract(std::string(module_of(name)) + ending).mapped()});
  weight = {Dtype::BF16, weight.shape(), std::move(joined)};
}

void split_gguf_scales(Tensors& tensors) {
  for (auto& [name, tensor] : tensors) {
    if (!has_joined_scales(tensor)) continue;
    const std::vector<QuantizedPart> parts = tensor.quantized()->parts;
    tensor = parts.front().tensor;
    for (const QuantizedPart& part : std::span(parts).subspan(1))
      add_tensor(tensors, std::string(module_of(name)) + part.suffix, part.tensor);
  }
}

}  // namespace graftfs
