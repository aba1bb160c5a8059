#pragma once

#include "codec/scheme.h"
#include "overlay/model/layout/layer_settings.h"
#include "overlay/recipe/context.h"

namespace graftfs {

// How a family of loaders names tensors and keeps settings. Each checkpoint has one, and steps ask
// it for whatever differs between them. A dialect has no state of its own.
class Dialect {
 public:
  virtual ~Dialect() = default;

  // The name of the container that its loaders read.
  virtual std::string_view container() const = 0;

  // The `format` that they need in the metadata of each shard, or "".
  virtual std::string_view shard_format() const { return {}; }

  // Throws unless that step can work on a model of this dialect, or take tensors from one.
  virtual void admit(std::string_view /*step*/) const {}

  // Completes a model that a format has just read.
  virtual void after_read(Checkpoint& /*model*/) const {}

  // Brings the settings in line with the tensors, which were `before`.
  virtual void after_step(const TensorSnapshot& before, Checkpoint& model) const = 0;

  // Reports where a finished model is at odds with itself or with its loaders.
  virtual void check(const Checkpoint& model, Diagnostics& diagnostics) const = 0;

  // The model in the form that conversions start from. Throws if graftfs has no way back to it.
  virtual Checkpoint to_transformers(Checkpoint model) const = 0;

  // Converts a model of any dialect to this one, with a scheme of this one. `arguments` are those
  // of the `quantize` step.
  virtual Checkpoint quantize(Checkpoint model, const SchemeEntry& scheme, const Node& arguments,
                              StepContext& context) const = 0;

  // The stack of layers with that prefix, or else the decoder's. Null if several could be that.
  virtual std::optional<LayerStack> find_stack(const Checkpoint& model, const ModelLayout& layout,
                                               const std::optional<std::string>& prefix) const = 0;

  // Makes the settings follow a new order of the stack. Returns false if none of them gives the
  // layers their kinds, though one should if they differ.
  virtual bool follow_layers(Checkpoint& model, const ModelLayout& layout, const LayerStack& stack,
                             const LayerOrder& order, Diagnostics& diagnostics) const = 0;

  virtual std::optional<uint64_t> hidden_size(const Checkpoint& model) const = 0;

  // Throws unless the tensors of `donor` are named and laid out for the same loaders.
  virtual void check_donor(const Checkpoint& model, const Checkpoint& donor) const = 0;

  // Is called before `grafted` join the model. It copies those of the settings that the model
  // lacks.
  virtual void before_graft(Checkpoint& model, const Checkpoint& donor, const Tensors& grafted,
                            const Names& settings, Diagnostics& diagnostics) const = 0;

  // For reports, the settings that it keeps with the tensors. Null if it has files for them.
  virtual Json header(const Checkpoint& /*model*/) const { return nullptr; }

  // Whether those may have come from a source's file of this name.
  virtual bool fills_header(std::string_view /*file*/) const { return false; }

  // Follows a view's `output.metadata`. Returns the shards' metadata, unless it edits the header.
  virtual std::optional<Metadata> edit_metadata(Checkpoint& model, const Node& metadata,
                                                StepContext& context) const = 0;
};

const Dialect& mlx_dialect();
const Dialect& llama_cpp_dialect();

// The one whose loaders read those schemes.
inline const Dialect& dialect_of(SchemeFamily family) {
  return family == SchemeFamily::Ggml  ? llama_cpp_dialect()
         : family == SchemeFamily::Mlx ? mlx_dialect()
                                       : transformers_dialect();
}

}  // namespace graftfs
