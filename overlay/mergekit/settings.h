#pragma once

// The `parameters` of a mergekit config, with their filters and gradients.

#include "overlay/model/merge/method.h"
#include "overlay/recipe/context.h"

namespace graftfs {

// A filter applies to a tensor if it is a substring of either name.
using FilterNames = std::array<std::string, 2>;
bool passes_filter(const FilterNames& names, std::string_view filter);

class MergeSettings {
 public:
  MergeSettings() = default;
  // `parameters` may be null. A parameter that the method lacks, or that is not per model when
  // `of_model` is set, is ignored as in mergekit, with a warning.
  MergeSettings(const Node* parameters, const MergeMethod& method, bool of_model,
                StepContext& context);

  // `depth` runs from 0 at the first layer of a slice to 1 at its last.
  std::optional<double> find(const MergeParameter& parameter, const FilterNames& tensor,
                             double depth) const;

  const std::vector<Node>& filters() const { return filters_; }

 private:
  struct Case {
    std::string filter;  // Part of a tensor's name.
    std::vector<double> gradient;
  };

  std::map<std::string_view, std::vector<Case>> cases_;
  std::vector<Node> filters_;
};

// Resolves the method's parameters of one scope, each from the first level that has it.
MergeValues resolve_values(const MergeMethod& method, MergeParameter::Of scope,
                           std::initializer_list<const MergeSettings*> levels,
                           const FilterNames& tensor, double depth);

// Finds a key, but treats a null value as absent, since mergekit writes such keys into its configs.
const Node* find_given(const Node& map, std::string_view key);

// Warns of the other keys of `map`, which mergekit ignores.
void pass_over_other_keys(const Node& map, const std::vector<std::string_view>& keys,
                          StepContext& context);

}  // namespace graftfs
