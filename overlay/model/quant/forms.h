#pragma once

#include <memory>
#include <vector>

#include "codec/scheme.h"
#include "overlay/model/layout/model_layout.h"
#include "overlay/model/quant/settings.h"

namespace graftfs {

// One way to store quantized weights. The registry in forms.cpp has an entry for each.
struct WeightForm {
  QuantMethod method;
  std::string_view quant_method;  // Its name in a config.
  // The tensors that belong together, by what follows the module's path.
  std::vector<std::pair<std::string_view, PartRole>> parts;
  // Fills in the format of a weight, and returns its shape. It throws what keeps the weight from
  // being decoded.
  Shape (*recognize)(QuantFormat& format, const Quantized& weight) = nullptr;
  Tensor (*decode)(const Tensor& weight, Dtype dtype) = nullptr;
  // The schemes that encode it, and what their own tools write into a config.
  std::optional<SchemeFamily> schemes = {};
  Declaration (*declare)(const Scheme::Facts& scheme) = nullptr;
};

const std::vector<WeightForm>& weight_forms();

// The role that any form gives the suffix. A file may lack the config that says which form it has.
std::optional<PartRole> role_of_suffix(std::string_view suffix);

// A weight of any form as BF16, F16 or F32, computed when read. A plain tensor stays as it is.
// Throws, with the cause, unless it can be decoded.
Tensor decode(const Tensor& weight, Dtype dtype);
bool can_decode(const Tensor& weight);

// The forms' own functions, for the registry.
Tensor decode_codes(const Tensor& weight, Dtype dtype);
Tensor decode_ggml(const Tensor& weight, Dtype dtype);
Declaration declare_compressed_tensors(const Scheme::Facts& scheme);
Declaration declare_mlx(const Scheme::Facts& scheme);

// Quantizes those of the plain weights that the model has. They are computed when read.
void encode_weights(Tensors& tensors, const Names& names,
                    const std::shared_ptr<const Scheme>& scheme, const ModelLayout& layout);

// A BF16, F16 or F32 tensor as one of those, or as a type that encode_blocks gives.
Tensor encode_ggml(const Tensor& tensor, Dtype dtype);

// The experts of gpt-oss in ggml's MXFP4, with the same codes, as [experts, outputs, inputs].
Tensor repacked_mxfp4(const Quantized& weight);

// Works out the format of quantized weights from a declaration and their parts' dtypes and shapes.
class Recognizer {
 public:
  explicit Recognizer(Declaration declaration);

  QuantMethod method() const { return declaration_->method; }
  // The parts as one weight. If they do not fit the declaration, its format has a `problem`.
  Tensor join(std::string_view module, std::vector<QuantizedPart> parts);

 private:
  std::shared_ptr<const QuantFormat> shared(QuantFormat format);

  std::shared_ptr<const Declaration> declaration_;
  SettingsIndex settings_;
  std::vector<std::shared_ptr<const QuantFormat>> formats_;
};

}  // namespace graftfs
