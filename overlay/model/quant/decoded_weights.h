#pragma once

// A model remembers the stored form of each weight that was decoded, for `quantize: same` and
// `repack`.

#include "overlay/model/checkpoint.h"

namespace graftfs {

// Whether it is a quantized weight, or has one of ggml's block types.
bool is_encoded(const Tensor& tensor);

// Gives the model `stored`, decoded, under that name, and remembers its stored form.
void decode_weight(Checkpoint& model, const std::string& name, const Tensor& stored, Dtype dtype);

// Returns what the weight was decoded from, or null if it was not, or has changed since.
const Tensor* find_stored_form(const Checkpoint& model, std::string_view name);

// Carries what is `known` of the tensors before a step over to those that it made of them.
DecodedWeights follow_decoded(const DecodedWeights& known, const Tensors& before,
                              const Tensors& after);

// Removes what only a quantized model uses, and remembers it as companions. Returns how many.
size_t set_aside_leftover_scales(Checkpoint& model);

// Adds the companions of the tensor that now has this name.
void restore_companions(Tensors& tensors, std::string_view name, const DecodedWeight& known);

}  // namespace graftfs
