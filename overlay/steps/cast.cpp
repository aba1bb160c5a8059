#include <algorithm>
#include <string>
#include <vector>

#include "overlay/model/quant/changes.h"
#include "overlay/model/quant/loose_scales.h"
#include "overlay/model/quant/stored_weights.h"
#include "overlay/recipe/selection.h"
#include "overlay/steps/floats.h"

namespace graftfs {
namespace {

// E8M0 is left out: it only ever holds scales.
bool is_castable(Dtype dtype) {
  return is_plain_float(dtype) || dtype == Dtype::F64 || dtype == Dtype::F8_E4M3 ||
         dtype == Dtype::F8_E5M2 || dtype == Dtype::F8_E4M3FNUZ || dtype == Dtype::F8_E5M2FNUZ;
}

std::vector<std::string> tensors_to_cast(const Tensors& tensors, const Node& arguments,
                                         StepContext& context) {
  std::vector<std::string> names;
  if (const Node* patterns = arguments.find("tensors"))
    names = select_tensors(tensors, *patterns, context);
  else
    for (const auto& entry : tensors) names.push_back(entry.first);
  const Node* skip = arguments.find("skip");
  if (skip != nullptr) return skip_tensors(std::move(names), tensors, *skip, context);
  return names;
}

Checkpoint apply_cast(Checkpoint model, const Node& arguments, StepContext& context) {
  const Dtype dtype = target_dtype(arguments);
  refuse_unknown_quantization(model);

  bool found = false, has_integers = false;
  for (const std::string& name : tensors_to_cast(model.tensors, arguments, context)) {
    Tensor& tensor = model.tensors.at(name);
    if (is_plain(tensor) && !is_castable(tensor.dtype())) {
      context.leave_alone(name, "not floating point");
      has_integers = true;
      continue;
    }
    if (const auto scale = find_loose_scale(model.tensors, name))
      fail("{} is scaled by {}, which a cast would ignore; use `dequantize`", name, *scale);
    tensor = with_context(name, [&] { return cast_tensor(tensor, dtype); });
    found = true;
  }
  if (!found && !context.optional)
    fail("none of the tensors is floating point; leave the step out, or mark it `optional: true`");

  const bool whole = std::ranges::all_of(model.tensors, [&](const auto& entry) {
    const Tensor& tensor = entry.second;
    return is_plain(tensor) && (tensor.dtype() == dtype || !is_castable(tensor.dtype()));
  });
  // Without one, transformers takes the dtype of the first shard, which may hold only integers.
  if (whole && model.files.contains(kConfigFile)) declare_dtype(model, dtype, has_integers);
  return model;
}

}  // namespace

Step cast_step() {
  return {"cast",
          "Converts floating-point tensors to another dtype",
          "f16",
          Step::Form::KeysOrShort,
          {dtype_key(kRequired),
           {"tensors", Takes::Patterns, kOptional, "the tensors to convert, if not all"},
           {"skip", Takes::Patterns, kOptional, "tensors to leave as they are"}},
          apply_cast};
}

}  // namespace graftfs
