#pragma once

#include "codec/arithmetic.h"
#include "overlay/dialect/dialect.h"

namespace graftfs {

// What became of the experts in a `quantize` step.
struct MovedExperts {
  Names chosen;  // The weights to quantize, by the names that they have now.
  uint64_t transposed = 0, stacked = 0;  // Both count stacks.
  Names precise = {};  // Those that the dialect has taken out of `chosen`, for kPreciseScheme.
};

inline constexpr std::string_view kPreciseScheme = "mlx-q8";

// transformers' dialect, which vLLM and SGLang share. MLX's differs only in its weights.
class TransformersDialect : public Dialect {
 public:
  std::string_view container() const override { return "safetensors"; }
  std::string_view shard_format() const override { return "pt"; }
  void after_read(Checkpoint& model) const override;
  void after_step(const TensorSnapshot& before, Checkpoint& model) const override;
  void after_last_step(Checkpoint& model, Diagnostics& diagnostics) const override;
  void check(const Checkpoint& model, Diagnostics& diagnostics, unsigned threads) const override;
  Checkpoint to_transformers(Checkpoint model, Diagnostics& /*diagnostics*/) const override {
    return model;
  }
  Checkpoint repack(Checkpoint model, const Node& arguments, StepContext& context) const override;
  void join_scales(Tensors& tensors, const std::string& name) const override;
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
  // Converts a model of any dialect to what this one's schemes start from.
  Checkpoint take_over(Checkpoint model, Diagnostics& diagnostics) const;

  // Does what the dialect's own converter does beside quantizing the chosen weights.
  virtual void convert(Checkpoint& /*model*/, const ModelLayout& /*layout*/,
                       MovedExperts& /*experts*/, bool /*is_default_choice*/,
                       Diagnostics& /*diagnostics*/) const {}
};

// Runs the checks that hold for every loader. A conversion runs them too, before it replaces the
// names and the config that they need.
void check_against_config(const Checkpoint& model, const ModelLayout& layout,
                          Diagnostics& diagnostics, unsigned threads = 1);

// Returns the weights that a `quantize` step takes, in name order, and reports the ones it leaves
// alone. Throws if no loader would read the choice, or if it is empty and the step is not optional.
Names choose_weights(Checkpoint& model, const ModelLayout& layout, const Scheme::Facts& scheme,
                     const Node& arguments, StepContext& context);

// Whether the scheme's loaders have a quantized form of this stack of experts.
bool can_lay_out(const ModelLayout& layout, std::string_view name, SchemeFamily family);

// In each layer with a chosen expert, lays out the experts as the scheme's loaders and converter
// do: one matrix for each expert and projection, or for MLX one stack for each projection. `chosen`
// must be sorted.
MovedExperts lay_out_experts(Tensors& tensors, const ModelLayout& layout, Names chosen,
                             SchemeFamily family, Diagnostics& diagnostics);

}  // namespace graftfs
