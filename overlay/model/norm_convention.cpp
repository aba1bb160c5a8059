#include "overlay/model/norm_convention.h"

namespace graftfs {

std::optional<bool> has_mlx_norms(const Checkpoint& model) {
  // The converter transposes these in the same breath, and mlx-lm itself goes by them.
  for (const auto& [name, tensor] : model.tensors)
    if (name.ends_with("conv1d.weight") && !tensor.is_absent() && tensor.shape().size() == 3)
      return tensor.shape().back() == 1;
  const auto format = model.metadata.find("format");
  if (format == model.metadata.end()) return std::nullopt;
  return format->second == "mlx";
}

}  // namespace graftfs
