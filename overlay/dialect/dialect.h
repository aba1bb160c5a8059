#pragma once

#include "codec/scheme.h"
#include "overlay/model/layout/layer_settings.h"
#include "overlay/recipe/selection.h"

namespace graftfs {

// Merges an adapter into a model that has transformers' names.
using AdapterMerge = std::function<void(Checkpoint& model, const Checkpoint& adapter)>;

// A model in the terms of another, which has transformers' names.
struct Counterpart {
  Tensors tensors;                // Those that the other model lacks keep their own names.
  Json settings, other_settings;  // Only those that both state, as header() has them.
};

// How a family of loaders names tensors and keeps settings. Each checkpoint has one, and steps ask
// it for whatever differs between them. A dialect has no state of its own.
class Dialect {
 public:
  virtual ~Dialect() = default;

  // Returns the name of the container that its loaders read.
  virtual std::string_view container() const = 0;

  // Returns the `format` that its loaders need in each shard's metadata, or "".
  virtual std::string_view shard_format() const { return {}; }

  // Throws unless that step can work on a model of this dialect, or take tensors from one.
  virtual void admit(std::string_view /*step*/) const {}

  // Completes a model that a format has just read.
  virtual void after_read(Checkpoint& /*model*/) const {}

  // Updates the settings after a step. `before` has the tensors as the step found them.
  virtual void after_step(const TensorSnapshot& before, Checkpoint& model) const = 0;

  // Runs once a view's last step has. It may give the model another dialect.
  virtual void after_last_step(Checkpoint& /*model*/, Diagnostics& /*diagnostics*/) const {}

  // Reports where a finished model is at odds with itself or with its loaders.
  virtual void check(const Checkpoint& model, Diagnostics& diagnostics, unsigned threads) const = 0;

  // Converts a model to the dialect that conversions start from. Throws if graftfs cannot.
  virtual Checkpoint to_transformers(Checkpoint model, Diagnostics& diagnostics) const = 0;

  // Whether its models have a config and a tokenizer's files. Others get them from a base.
  virtual bool has_config() const { return true; }

  // Gives a model without a config the names, dtypes and files of `base`, which may lack weights.
  // Its weights are decoded. `dtype` overrules the base's dtypes.
  virtual Checkpoint to_base(const Checkpoint& model, const Checkpoint& /*base*/,
                             std::optional<Dtype> /*dtype*/, Diagnostics& /*diagnostics*/) const {
    return model;
  }

  // Returns a model without a config as it compares with `other`. Throws if graftfs cannot tell.
  virtual Counterpart counterpart(const Checkpoint& model, const Checkpoint& /*other*/) const {
    return {model.tensors};
  }

  // Runs `merge` on the model as an adapter knows it.
  virtual void merge_adapter(Checkpoint& model, const Checkpoint& adapter,
                             const AdapterMerge& merge, Diagnostics& /*diagnostics*/) const {
    merge(model, adapter);
  }

  // Converts a model of any dialect to this one, with a scheme of this one. `arguments` are those
  // of the `quantize` step.
  virtual Checkpoint quantize(Checkpoint model, const SchemeEntry& scheme, const Node& arguments,
                              StepContext& context) const = 0;

  // Converts a model of any dialect to this one, and moves its codes. `arguments` are those of the
  // `repack` step.
  virtual Checkpoint repack(Checkpoint model, const Node& arguments,
                            StepContext& context) const = 0;

  // Makes one quantized weight of a tensor and those scales of it that are tensors of their own.
  virtual void join_scales(Tensors& tensors, const std::string& name) const = 0;

  // Undoes that for each weight, if the dialect keeps no joined ones.
  virtual void split_scales(Tensors& /*tensors*/) const {}

  // Finds the stack of layers with that prefix, or else the decoder's. Null if that is ambiguous.
  virtual std::optional<LayerStack> find_stack(const Checkpoint& model, const ModelLayout& layout,
                                               const std::optional<std::string>& prefix) const = 0;

  // Updates the settings for a new order of layers. Returns false if no setting gives each layer
  // its kind, which is a fault only if the layers differ.
  virtual bool follow_layers(Checkpoint& model, const ModelLayout& layout, const LayerStack& stack,
                             const LayerOrder& order, Diagnostics& diagnostics) const = 0;

  virtual std::optional<uint64_t> hidden_size(const Checkpoint& model) const = 0;

  // Throws unless the tensors of `donor` are named and laid out for the same loaders.
  virtual void check_donor(const Checkpoint& model, const Checkpoint& donor) const = 0;

  // Runs before `grafted` joins the model, and copies the `settings` that the model lacks.
  virtual void before_graft(Checkpoint& model, const Checkpoint& donor, const Tensors& grafted,
                            const Names& settings, Diagnostics& diagnostics) const = 0;

  // Returns the endings of the tensors that scale a weight, if they are tensors of their own.
  virtual Names scales_of(const Tensors& /*tensors*/, const std::string& /*weight*/) const {
    return {};
  }

  // Returns the names of other forms of a weight, such as a fused one, which it would replace.
  virtual Names rivals_of(std::string_view /*weight*/) const { return {}; }

  // Runs before tensors of `source`, which may be the model itself, get these names in the model.
  virtual void before_moves(Checkpoint& /*model*/, const Checkpoint& /*source*/,
                            const std::vector<Renaming>& /*moves*/,
                            Diagnostics& /*diagnostics*/) const {}

  // Returns the settings stored with the tensors, for reports. Null if they are in separate files.
  virtual Json header(const Checkpoint& /*model*/) const { return nullptr; }

  // Whether a source's file of this name may have gone into header().
  virtual bool fills_header(std::string_view /*file*/) const { return false; }

  // Applies a view's `output.metadata`. Returns the shards' metadata, unless it edits the header.
  virtual std::optional<Metadata> edit_metadata(Checkpoint& model, const Node& metadata,
                                                StepContext& context) const = 0;
};

const Dialect& mlx_dialect();
const Dialect& llama_cpp_dialect();

// Returns the dialect whose loaders read this family of schemes.
inline const Dialect& dialect_of(SchemeFamily family) {
  return family == SchemeFamily::Ggml  ? llama_cpp_dialect()
         : family == SchemeFamily::Mlx ? mlx_dialect()
                                       : transformers_dialect();
}

}  // namespace graftfs
