#pragma once

// mlx-lm and transformers may have other numbers under one name, so their tensors must not be
// mixed.

#include "overlay/dialect/mlx_rules.h"
#include "overlay/recipe/context.h"

namespace graftfs {

// Meets the models and adapters whose values one step combines.
class CombinedForms {
 public:
  // Throws if the tensors that the request wants are in another form than the first model's.
  void meet(const Checkpoint& model, const LoadRequest& request);

 private:
  void meet_adapter(const Checkpoint& adapter) const;

  std::optional<MlxRules> rules_;  // The first model's.
  bool is_mlx_ = false;
  Names altered_;  // Those of its tensors that transformers has in another form.
};

// Defers a complaint about each grafted tensor of the other form. A later step may still mend it.
void check_grafted_form(Checkpoint& model, const Checkpoint& donor, const Tensors& grafted);

}  // namespace graftfs
