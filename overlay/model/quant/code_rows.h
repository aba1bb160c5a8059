#pragma once

// The form that every weight passes through on its way to another format: rows of codes in a bit
// stream, with scales and offsets. Whatever needs no change stays the source's own data.

#include <optional>

#include "base/error.h"
#include "codec/scheme.h"
#include "overlay/model/quant/format.h"

namespace graftfs {

// Says why a weight cannot keep both its codes and its values in another format.
class NoCounterpart : public Error {
 public:
  using Error::Error;
};

struct CodeRows {
  Shape shape;        // Its last axis is that of the inputs.
  Encoding encoding;  // Never Signed, and its group size is never 0.
  uint64_t block_rows = 1;  // As in QuantFormat.
  DataPtr codes;
  Tensor scales;
  // Biases for MlxAffine, and otherwise zero points less 2^(bits-1). They are like the scales.
  std::optional<Tensor> offsets = {};
  std::optional<Tensor> packed_zero_points = {};  // The same, as compressed-tensors stores them.
  std::optional<Tensor> global_scale = {};        // F32, with one value or one for each matrix.
  std::optional<Tensor> input_scale = {};         // It divides if the global scale does.

  bool has_integers() const {
    return encoding.kind == CodeKind::Offset || encoding.kind == CodeKind::MlxAffine;
  }
  bool has_zero_points() const { return offsets && encoding.kind == CodeKind::Offset; }
};

// Takes a quantized weight, or a tensor of a block type. All of these throw NoCounterpart.
CodeRows rows_of(const Tensor& weight);

// Repeats the scales and offsets, so that each row has its own for every `group_size` columns.
// That must divide both the old size and the row.
CodeRows regrouped(CodeRows rows, uint64_t group_size);

// Returns the largest size that `regrouped` takes.
uint64_t even_group_size(const CodeRows& rows);

// Gives integer codes at least as many bits as they have. Zero points go into the codes, which
// takes one more.
CodeRows widened(CodeRows rows, unsigned bits);

// Turns integers around a zero point into MlxAffine, with scales and biases rounded to `dtype`.
CodeRows with_biases(CodeRows rows, Dtype dtype);

// Makes the global scale and the input scale multiply, or divide.
CodeRows with_global_use(CodeRows rows, GlobalScale use);

// Returns the family of schemes whose loaders read the weight as it is, if there is one.
std::optional<SchemeFamily> scheme_family_of(const Tensor& weight);

// Returns a weight's calibrated scale for its inputs, or null.
const Tensor* find_input_scale(const Tensor& weight);

}  // namespace graftfs
