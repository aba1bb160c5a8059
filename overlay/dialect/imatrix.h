#pragma once

// An importance matrix gives the mean square of the input to each column of a weight.

#include "codec/gguf_value.h"
#include "codec/scheme.h"
#include "overlay/model/layout/family.h"
#include "overlay/recipe/selection.h"

namespace graftfs {

class Imatrix {
 public:
  // Reads the `imatrix` of a `quantize` step, if it has one. `model` is as the step found it.
  // Throws if the file is for another model, or if the scheme takes none.
  static std::optional<Imatrix> of_step(const Checkpoint& model, const SchemeEntry& scheme,
                                        const Node& arguments, StepContext& context);

  // Returns the importances of those `weights` that have an entry, and reports the others. `model`
  // may have been converted since. Each is an F32 tensor of [matrices, columns], with one row for
  // each matrix of a stack. Reading one throws for a value that is negative or not finite.
  Tensors importances(const Checkpoint& model, const Names& weights,
                      Diagnostics& diagnostics) const;

  // Adds the keys by which a GGUF tells of its imatrix.
  void record(GgufKeys& keys) const;

 private:
  struct Contents;

  std::shared_ptr<const Contents> contents_;
};

}  // namespace graftfs
