#pragma once

#include <map>
#include <string>

#include "codec/scheme.h"
#include "overlay/model/checkpoint.h"

namespace graftfs {

// Counts the values that a default choice wants and cannot take.
class Shortfall {
 public:
  // `columns` is 0 unless another group size might take the weight.
  void add(const Tensors::value_type& weight, uint64_t columns, std::string reason);

  // Leaves advice with the model if that is more than the `taken` values.
  void report(uint64_t taken, const Scheme::Facts& scheme, Checkpoint& model) const;

 private:
  std::string way_out(uint64_t taken, const Scheme::Facts& scheme) const;

  uint64_t values_ = 0, largest_ = 0;
  std::map<uint64_t, uint64_t> values_by_columns_;
  const Tensors::value_type* example_ = nullptr;
  std::string reason_;
};

}  // namespace graftfs
