#include "overlay/dialect/mlx.h"

#include "overlay/model/layout/ties.h"
#include "overlay/steps/floats.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {

void note_declared_dtype(const Json& config, Dtype weights, StepContext& context) {
  const Json* declared = find_setting(config, "torch_dtype");
  if (declared == nullptr) declared = find_setting(config, "dtype");
  const std::string_view actual = config_dtype_name(weights);
  if (declared != nullptr && declared->is_string() && declared->get<std::string>() != actual)
    context.note(
        fmt::format("the weights are {} and the config says {}; to quantize from the "
                    "config's dtype, as mlx_lm.convert does, `cast` first",
                    actual, declared->get<std::string>()));
}

void finish_mlx_conversion(Tensors& tensors, const Architecture& architecture,
                           StepContext& context) {
  if (architecture.fact("mlx_shifted").is_null()) return;
  const bool tied = Ties(tensors, architecture).are_on();
  std::erase_if(tensors, [&](const auto& entry) {
    return architecture.is(entry.first, Mark::Mtp) ||
           (tied && architecture.is_output_head(entry.first));
  });
  for (auto& entry : tensors) {
    Tensor& tensor = entry.second;
    with_context(entry.first, [&] {
      if (architecture.is(entry.first, Mark::MlxShifted))
        tensor = add_to_tensor(tensor, 1);
      else if (entry.first.ends_with("conv1d.weight") && tensor.shape().size() == 3 &&
               tensor.shape()[2] != 1)
        tensor = permute(tensor, {0, 2, 1});
    });
  }
  context.note(
      "as mlx_lm.convert does, added 1 to the norms, turned the convolutions and left out any MTP "
      "head");
}

std::vector<std::string> take_precise_weights(std::vector<std::string>& names,
                                              const Tensors& tensors,
                                              const Architecture& architecture,
                                              uint64_t group_size) {
  std::vector<std::string> precise;
  std::erase_if(names, [&](const std::string& name) {
    if (!architecture.is(name, Mark::MlxEightBits) ||
        tensors.at(name).shape().back() % group_size != 0)
      return false;
    precise.push_back(name);
    return true;
  });
  return precise;
}

}  // namespace graftfs
