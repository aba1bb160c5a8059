#include "overlay/steps/moves.h"

#include <algorithm>

#include "overlay/dialect/dialect.h"

namespace graftfs {

std::vector<Renaming> with_scales(const Checkpoint& model, const Tensors& tensors,
                                  std::vector<Renaming> moves) {
  std::vector<Renaming> more;
  for (const Renaming& move : moves)
    for (const std::string& ending : model.dialect->scales_of(tensors, move.from))
      if (std::string scale = std::string(module_of(move.from)) + ending;
          !std::ranges::binary_search(moves, scale, {}, &Renaming::from))
        more.push_back({std::move(scale), std::string(module_of(move.to)) + ending});
  moves.insert(moves.end(), more.begin(), more.end());
  return moves;
}

Tensors with_scales(const Checkpoint& model, const std::vector<std::string>& names) {
  Tensors chosen;
  for (const std::string& name : names) {
    chosen.insert(chosen.end(), *model.tensors.find(name));
    for (const std::string& ending : model.dialect->scales_of(model.tensors, name))
      chosen.insert(*model.tensors.find(std::string(module_of(name)) + ending));
  }
  return chosen;
}

}  // namespace graftfs
