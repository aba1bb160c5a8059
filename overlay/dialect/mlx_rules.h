#pragma once

// mlx.json says how to undo what mlx-lm does to the tensors of a model_type:
//
//   prefixes    For a start of mlx-lm's names, that of transformers'. The first match counts.
//   rules       "SOURCE...": "TARGET WORD...". Each word, which mlx_rules.cpp explains, acts on the
//               list of the sources. A name that starts with a dot follows a layer's number, and
//               has `#` for an expert's. Any other is the end of a name outside the layers.
//   zeros       The ends of names that mlx-lm leaves out, and computes without.
//   text_type   For a model with towers, the model_type that mlx-lm runs its language model as.
//               It is just `true` if transformers has no class for that.
//   one_way     mlx-lm does not read the form that graftfs turns it back to.

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

struct MlxRule {
  Names sources;
  std::string target;
  Names words;

  // Whether mlx-lm has other numbers under the same name.
  bool changes_values() const;
};

class MlxRules {
 public:
  explicit MlxRules(const ModelLayout& layout);

  // Returns the family's entry, or null.
  const Json& facts() const { return *facts_; }

  const std::vector<MlxRule>& all() const { return rules_; }

  // Returns the rule that has the tensor as a source, or null.
  const MlxRule* find(std::string_view name) const;

  std::string with_usual_prefix(std::string_view name) const;

 private:
  const Json* facts_;
  std::vector<MlxRule> rules_;
};

// Whether it is a convolution whose channels come last, as MLX wants them.
bool is_turned_convolution(std::string_view name, const Tensor& tensor);

// Returns the tensors as transformers has them. A weight stays quantized unless a rule cuts across
// its scales. graftfs's own schemes leave most of mlx-lm's changes to its loader, so each rule
// applies only where the name or the shape shows it, or else if the model `is_converted`.
Tensors undo_mlx_rules(const Tensors& tensors, const ModelLayout& layout, const MlxRules& rules,
                       bool is_converted);

}  // namespace graftfs
