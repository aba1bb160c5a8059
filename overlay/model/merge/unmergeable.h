#pragma once

// Tensors of which a weighted sum means nothing, for `blend` and mergekit configs.

#include "overlay/model/layout/model_layout.h"
#include "overlay/model/lora/adapter_formats.h"

namespace graftfs {

// Reports a tensor that is_adapter_factor() has found.
void report_adapter_factor(std::string_view name, Diagnostics& diagnostics);

// Such tensors are counters, masks, index tables and packed weights.
bool holds_whole_numbers(Dtype dtype);

// The result keeps one model's whole numbers, which is right only if the others have the same.
class WholeNumbers {
 public:
  WholeNumbers(const ModelLayout& layout, Diagnostics& diagnostics)
      : layout_(layout), diagnostics_(diagnostics) {}

  // `other` is null if the model `label` lacks the tensor. Only the first difference is reported.
  void compare(const std::string& name, const Tensor& kept, const Tensor* other,
               std::string_view label);

 private:
  const ModelLayout& layout_;
  Diagnostics& diagnostics_;
  bool has_reported_ = false;
};

}  // namespace graftfs
