#pragma once

#include "codec/arithmetic.h"
#include "overlay/dialect/dialect.h"

namespace graftfs {

// What became of the experts in a `quantize` step.
struct MovedExperts {
  Names chosen;  // The weights to quantize, by the names that they have now.
  uint64_t transposed = 0, stacked = 0;  // Both count stacks.
};

// transformers' dialect, which vLLM and SGLang share. MLX's differs only in its weights.
class TransformersDialect : public Dialect {
 public:
  std::string_view container() const override { return "safetensors"; }
  void after_read(Checkpoint& model) const override;
  void after_step(const TensorSnapshot& before, Checkpoint& model) const override;
  void check(const Checkpoint& model, Diagnostics& diagnostics) const override;
  Checkpoint to_transformers(Checkpoint model) const override { return model; }
  Checkpoint quantize(Checkpoint model, const SchemeEntry& entry, const Node& arguments,
                      StepContext& context) const override;
  std::optional<LayerStack> find_stack(const Checkpoint& model, const ModelLayout& layout,
                                       const std::optional<std::string>& prefix) const override;
  bool follow_layers(Checkpoint& model, const ModelLayout& layout, const LayerStack& stack,
                     const LayerOrder& order, Diagnostics& diagnostics) const override;
  std::optional<uint64_t> hidden_size(const Checkpoint& model) const override;
  void check_donor(const Checkpoint& model, const Checkpoint& donor) const override;
  void before_graft(Checkpoint& model, const Checkpoint& donor, const Tensors& grafted,
                    const Names& settings, Diagnostics& diagnostics) const override;
  std::optional<Metadata> edit_metadata(Checkpoint& model, const Node& metadata,
                                        StepContext& context) const override;

 protected:
  // Does what the dialect's own converter does beside quantizing the chosen weights.
  virtual void convert(Checkpoint& /*model*/, const ModelLayout& /*layout*/,
                       MovedExperts& /*experts*/, bool /*is_default_choice*/,
                       Diagnostics& /*diagnostics*/) const {}
};

// The checks that hold for every loader. A conversion runs them too, before the names and the
// config that they go by are gone.
void check_against_config(const Checkpoint& model, const ModelLayout& layout,
                          Diagnostics& diagnostics);

// The weights that a `quantize` step takes, in name order. Reports those that it leaves alone, and
// throws for a choice that no loader would read, or for an empty one unless the step is optional.
Names choose_weights(Checkpoint& model, const ModelLayout& layout, const Scheme::Facts& scheme,
                     const Node& arguments, StepContext& context);

// Whether the scheme's loaders have a quantized form of this stack of experts.
bool can_lay_out(const ModelLayout& layout, std::string_view name, SchemeFamily family);

// Puts the experts of each layer that has a chosen one as the scheme's loaders want them, which is
// also what its own converter writes: a matrix for each expert and projection, or for MLX a stack
// for each projection. `chosen` is sorted.
MovedExperts lay_out_experts(Tensors& tensors, const ModelLayout& layout, Names chosen,
                             SchemeFamily family, Diagnostics& diagnostics);

// Some families compute with 1 + w, and mlx_lm.convert stores that sum where the Hub has w. This
// says whether the model's norms hold the sum, and is null if there is no telling.
std::optional<bool> has_mlx_norms(const Checkpoint& model);

// Has the finished view report grafted norms of the other convention, unless a step shifts them.
void check_grafted_norms(Checkpoint& model, const Checkpoint& donor, const Tensors& grafted);

}  // namespace graftfs
