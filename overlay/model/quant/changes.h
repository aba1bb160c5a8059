#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "overlay/model/layout/model_layout.h"
#include "overlay/model/quant/format.h"

namespace graftfs {

// What a step did, as far as a quantization config cares: a name counts as departed and arrived
// when it changes between plain and quantized, or between settings, but not when only values do.
struct QuantChanges {
  using Entry = const Tensors::value_type*;

  QuantChanges(const TensorSnapshot& before, const Tensors& after, const Architecture& described);

  // The name that an arrived plain tensor had before it was renamed or copied, or null.
  Entry origin_of(const Tensor& plain) const;

  const Tensors& now;
  const Architecture& architecture;
  std::vector<Entry> arrived, departed;
  bool first = false;  // The declaration was not written for this model, so all has arrived.

 private:
  std::unordered_map<const Data*, Entry> origins_;
};

// Null for a plain or absent tensor.
const QuantFormat* format_of(const Tensor& tensor);
bool is_plain(const Tensor& tensor);

}  // namespace graftfs
