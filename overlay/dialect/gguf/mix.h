#pragma once

// A mix gives each tensor of a GGUF model one of ggml's types.

#include "overlay/dialect/gguf/gguf_model.h"
#include "overlay/dialect/imatrix.h"

namespace graftfs {

inline constexpr std::string_view kFileTypeKey = "general.file_type";

using TypesByName = std::map<std::string, Dtype, std::less<>>;

// What the `types` of a `quantize` step put in place of the mix's own choice.
struct GivenTypes {
  TypesByName types;
  std::optional<uint32_t> file_type = {};  // That of the GGUF which they are copied from.
};

GivenTypes given_types(const Checkpoint& model, const Node& types, StepContext& context);

// Names the output head, which is the embedding if the two are tied.
inline std::string_view gguf_head(const Tensors& tensors) {
  return tensors.contains(kGgufHead) ? kGgufHead : kGgufEmbedding;
}

// Whether llama-quantize would give the tensor a block type.
bool may_have_blocks(std::string_view name, const Tensor& tensor);

// Returns the type that llama-quantize wants for each tensor that it would convert, whether or not
// the rows fit that type.
TypesByName choose_types(const Checkpoint& model, const SchemeEntry& mix, const TypesByName& given,
                         bool has_imatrix);

// Returns the type for rows of this length: `wanted`, or else one with smaller blocks.
Dtype fitting_type(Dtype wanted, uint64_t columns);

// Gives each chosen type its fitting_type, and reports those that change.
void fit_types_to_rows(const Tensors& tensors, TypesByName& chosen, Diagnostics& diagnostics);

// Lists the types that a mix can give, from the widest.
std::vector<Dtype> mixable_types();

// Gives each tensor its type, also one that is quantized already. MXFP4 stays, unless `dequantize`
// has decoded it or it is `given` another type.
void apply_mix(Checkpoint& model, const SchemeEntry& mix, const GivenTypes& given,
               const std::optional<Imatrix>& imatrix, Diagnostics& diagnostics);

// A weight that was decoded and then left alone is stored as before, so that it is rounded only
// once more, or not at all.
void undo_decoding(Checkpoint& model);

// A scale of the weight's own stays beside it, so it needs no thought here.
Tensor in_ggml_type(const Tensor& tensor, Dtype dtype, const Tensor* importances = nullptr);

void set_file_type(GgufModel& gguf, uint32_t file_type);

}  // namespace graftfs
