#pragma once

// A model's folder may hold adapters too, beside its weights or in folders below them.

#include "overlay/model/checkpoint.h"
#include "overlay/model/lora/adapter_formats.h"

namespace graftfs {

struct OwnAdapter {
  std::string folder;   // Empty, or a path that ends in a slash.
  std::string weights;  // The path of its file.
  std::string source;   // What a `lora` step would call it.

  bool is_of_mlx() const;

  // Whether transformers puts it on whenever it loads the model.
  bool is_loaded() const { return folder.empty() && !is_of_mlx(); }
};

// Lists those that are still among the model's files. There are none if the model is an adapter.
std::vector<OwnAdapter> own_adapters(const Checkpoint& model);

// Identifies the weights of a source that was read as an adapter, however its path was spelled.
std::optional<Digest> adapter_identity(const Checkpoint& adapter);

// Takes the files of an adapter that is now merged out of the model's.
void forget_adapter(Checkpoint& model, const OwnAdapter& adapter);

// Records that the adapters below the weights no longer fit. They cannot be merged unasked, since
// nothing tells whether the weights have them already.
void outgrow_other_adapters(Checkpoint& model, std::string_view why, bool keeps_those_of_mlx,
                            Diagnostics& diagnostics);

// Refuses each adapter that no longer fits the model, unless a step merged or dropped it.
void check_own_adapters(const Checkpoint& model, Diagnostics& diagnostics);

}  // namespace graftfs
