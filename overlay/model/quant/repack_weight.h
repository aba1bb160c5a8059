#pragma once

// Stores rows of codes in each format that `repack` writes. Each throws NoCounterpart if that would
// change a value. Without `exact`, a scale or bias may be rounded.

#include "overlay/model/quant/code_rows.h"
#include "overlay/model/quant/forms.h"

namespace graftfs {

// Makes the weights of one model in compressed-tensors' formats or MLX's.
class WeightPacker {
 public:
  // `has_cache_scales` says that the model keeps scales for a KV cache in FP8.
  WeightPacker(SchemeFamily family, bool exact, bool has_cache_scales)
      : family_(family), exact_(exact), has_cache_scales_(has_cache_scales) {}

  Tensor pack(CodeRows rows);

 private:
  Tensor pack_compressed(CodeRows rows);
  Tensor pack_mlx(CodeRows rows);
  Tensor join(const Declaration& declaration, std::vector<QuantizedPart> parts);

  SchemeFamily family_;
  bool exact_, has_cache_scales_;
  std::map<std::string, Recognizer> recognizers_;  // By the text of the declaration.
};

// Returns the codes and their scales in one of ggml's block types, without any global scale. With
// `exact`, a scale or bias that turns out not to fit F16 fails the read.
Tensor pack_blocks(CodeRows rows, bool exact);

}  // namespace graftfs
