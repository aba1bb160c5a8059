#pragma once

// Moving the tensors of a stack of layers, for the `layers` step.

#include <map>
#include <string>
#include <vector>

#include "overlay/model/layout/layer_settings.h"

namespace graftfs {

// The tensors of one numbered list, out of their model.
class LayerList {
 public:
  // Takes them out of `tensors`.
  LayerList(Tensors& tensors, std::string prefix);

  const std::string& prefix() const { return prefix_; }
  // One more than the highest number, or 0.
  uint64_t length() const { return layers_.empty() ? 0 : layers_.rbegin()->first + 1; }
  // Throws unless it has every layer of the order.
  void check(const LayerOrder& order) const;
  // A tensor that the new layer of some number has and the old one lacked, or the reverse.
  std::optional<std::string> changed_kind(const LayerOrder& order,
                                          const Architecture& architecture) const;
  void put_back(Tensors& tensors, const LayerOrder& order, const Architecture& architecture) const;

 private:
  using Layer = std::map<std::string, Tensor>;  // By what follows the number.

  std::string name_of(uint64_t number, std::string_view rest) const;
  // What follows the number in a name that only one of two layers has.
  std::optional<std::string> odd_name(uint64_t one, uint64_t other,
                                      const Architecture& architecture) const;

  std::string prefix_;
  std::map<uint64_t, Layer> layers_;
};

// Reorders the tensors outside the stack that have a block for each layer, and returns their names.
std::vector<std::string> reorder_layer_blocks(Tensors& tensors, const Architecture& architecture,
                                              const LayerOrder& order);

}  // namespace graftfs
