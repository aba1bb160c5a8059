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
  // The suffixes that a weight's stored tensors have after the module's path, with their roles.
  std::vector<std::pair<std::string_view, PartRole>> parts;
  // Fills in a weight's format and returns its shape. Throws the reason if it cannot be decoded.
  Shape (*recognize)(QuantFormat& format, const Quantized& weight) = nullptr;
  Tensor (*decode)(const Tensor& weight, Dtype dtype) = nullptr;
  Tensor (*encode)(const Tensor& values, const Tensor& like) = nullptr;
  // The schemes that encode it, and what their own tools write into a config.
  std::optional<SchemeFamily> schemes = {};
  Declaration (*declare)(const Scheme::Facts& scheme) = nullptr;
};

const std::vector<WeightForm>& weight_forms();

// Looks the suffix up in every form, since a file may lack the config that says which form it has.
std::optional<PartRole> role_of_suffix(std::string_view suffix);

// Decodes a weight of any form to BF16, F16 or F32 when it is read. A plain tensor stays as it is.
// Throws, with the cause, if the weight cannot be decoded.
Tensor decode(const Tensor& weight, Dtype dtype);
bool can_decode(const Tensor& weight);

// Throws, with the cause, for a quantized weight that cannot be decoded. Call it before advising
// `dequantize`.
void refuse_undecodable(std::string_view name, const Tensor& weight);

// Encodes plain values in the form of `like`, with its settings. Throws if graftfs cannot.
Tensor encode_like(const Tensor& values, const Tensor& like);

// Returns a weight of GPTQ's or AWQ's layout as compressed-tensors packs it, with the same values.
// Any other stays as it is. It has zero points only if the config does not say `sym`, and a
// GroupIndex only under `desc_act`. Reading its scales fails if the data contradict those claims.
Tensor in_rows(const Tensor& weight);

// Returns the biases or signed zero points of a weight that decode_codes reads, laid out like its
// scales and in their dtype.
Tensor offsets_like_scales(const Tensor& weight);

// These throw the problem of a weight that lacks a part, or whose part does not fit.
const Tensor& needed_part(const Quantized& weight, PartRole role, std::string_view what);
void expect_part(const Tensor& part, std::string_view what, Dtype dtype, const Shape& shape);

// Reads a GroupIndex. Throws if it names a group that does not exist.
std::vector<uint32_t> read_group_index(const Data& index, uint64_t groups);
bool is_in_order(std::span<const uint32_t> group_of, uint64_t group_size);

// The registry points to these functions.
Shape recognize_compressed_tensors(QuantFormat& format, const Quantized& weight);
Shape recognize_mlx(QuantFormat& format, const Quantized& weight);
Shape recognize_fp8(QuantFormat& format, const Quantized& weight);
Shape recognize_blocks(QuantFormat& format, const Quantized& weight);
Shape recognize_modelopt(QuantFormat& format, const Quantized& weight);
Shape recognize_columns(QuantFormat& format, const Quantized& weight);
Shape recognize_bitsandbytes(QuantFormat& format, const Quantized& weight);
Tensor encode_columns(const Tensor& values, const Tensor& like);
Tensor encode_bitsandbytes(const Tensor& values, const Tensor& like);
Tensor encode_codes(const Tensor& values, const Tensor& like);
Tensor encode_mlx(const Tensor& values, const Tensor& like);
Tensor encode_ggml_like(const Tensor& values, const Tensor& like);
Tensor decode_codes(const Tensor& weight, Dtype dtype);
Tensor decode_columns(const Tensor& weight, Dtype dtype);
Tensor decode_bitsandbytes(const Tensor& weight, Dtype dtype);
Tensor decode_ggml(const Tensor& weight, Dtype dtype);
Declaration declare_compressed_tensors(const Scheme::Facts& scheme);
Declaration declare_mlx(const Scheme::Facts& scheme);

// Quantizes each named plain weight that the model has. The codes are computed when read.
// `importances` are as Imatrix gives them.
void encode_weights(Tensors& tensors, Names names, const std::shared_ptr<const Scheme>& scheme,
                    const ModelLayout& layout, const Tensors& importances = {},
                    unsigned threads = 1);

// Converts a BF16, F16 or F32 tensor to one of these dtypes, or to a type that can_encode_blocks.
Tensor encode_ggml(const Tensor& tensor, Dtype dtype, const Tensor* importances = nullptr);

// Works out the format of quantized weights from a declaration and their parts' dtypes and shapes.
class Recognizer {
 public:
  explicit Recognizer(Declaration declaration);

  QuantMethod method() const { return declaration_->method; }

  // Joins the parts into one weight, whose format has a `problem` if they do not fit the config.
  Tensor join(std::string_view module, std::vector<QuantizedPart> parts);

 private:
  std::shared_ptr<const QuantFormat> shared(QuantFormat format);

  std::shared_ptr<const Declaration> declaration_;
  SettingsIndex settings_;
  std::vector<std::shared_ptr<const QuantFormat>> formats_;
};

}  // namespace graftfs
