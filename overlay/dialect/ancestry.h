#pragma once

// Follows the matrices of a model back through the steps that made it.

#include "overlay/dialect/matrices.h"

namespace graftfs {

// The last step that a model went through. The ancestry of `before` has the earlier ones.
class Ancestry {
 public:
  enum class Effect : uint8_t {
    Values,  // Each matrix keeps its meaning, though its values, name or form may change.
    Moves,   // It only renames, cuts and joins, so `repeat` shows where each matrix came from.
    Other    // What it changes is something new.
  };

  Checkpoint before;
  std::string_view step;
  Effect effect;
  std::function<Tensors(Checkpoint)> repeat = {};
};

// Finds the matrices of a step's result in the model that the step found.
class StepBack {
 public:
  // Keeps a reference to the step.
  explicit StepBack(const Ancestry& step) : step_(step), before_(step.before) {}

  const Ancestry& step() const { return step_; }
  const MatrixIndex& before() const { return before_; }

  // Returns null for a matrix that is new, or whose columns were moved.
  std::optional<MatrixPlace> parent(MatrixPlace matrix) const;

 private:
  // The step's result on tensors whose values are their own addresses.
  struct Repeated {
    std::map<uint64_t, const Tensors::value_type*> by_address;  // Of each one's first element.
    Tensors after;
  };

  const Repeated& repeated() const;
  std::optional<MatrixPlace> moved_from(MatrixPlace matrix) const;

  const Ancestry& step_;
  MatrixIndex before_;
  mutable std::optional<Repeated> repeated_;
};

}  // namespace graftfs
