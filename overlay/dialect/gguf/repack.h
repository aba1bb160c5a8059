#pragma once

#include <functional>

#include "overlay/dialect/repack.h"

namespace graftfs {

// Keeps the codes of quantized weights through a conversion to GGUF.
class BlockMover {
 public:
  // One tensor of GGUF, and the weight or the experts that it is made of.
  struct Move {
    const std::string& source;
    const std::vector<Tensor>& weights;
    const NameMap::GgufName& target;
    // Stacks and reorders tensors that stand for the weights.
    std::function<Tensor(const std::vector<Tensor>&)> arrange;
  };

  explicit BlockMover(RepackAccount& account) : account_(account) {}

  // Returns the tensor, in a block type or else decoded, and adds any scales of it to `result`.
  Tensor move(const Move& move, const ModelLayout& layout, std::string_view architecture,
              Tensors& result);

 private:
  Tensor in_blocks(const Move& move, std::string_view architecture, Tensors& result);

  RepackAccount& account_;
};

// Converts a model as the overload without a mover does, but for its quantized weights.
Checkpoint converted_for_llama_cpp(Checkpoint model, BlockMover* mover, Diagnostics& diagnostics);

}  // namespace graftfs
