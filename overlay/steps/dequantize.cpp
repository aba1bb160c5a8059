#include <algorithm>
#include <string>

#include "base/text.h"
#include "overlay/model/quant/changes.h"
#include "overlay/model/quant/decoded.h"
#include "overlay/model/quant/loose_scales.h"
#include "overlay/model/quant/stored_weights.h"
#include "overlay/recipe/selection.h"
#include "overlay/steps/floats.h"

namespace graftfs {
namespace {

Checkpoint apply_dequantize(Checkpoint model, const Node& arguments, StepContext& context) {
  const Dtype dtype = target_dtype(arguments);
  refuse_unknown_quantization(model);

  const Node* patterns = arguments.find("tensors");
  std::vector<std::string> names;
  if (patterns != nullptr)
    names = select_tensors(model.tensors, *patterns, context);
  else
    for (const auto& entry : model.tensors) names.push_back(entry.first);

  bool found = false;
  for (const std::string& name : names) {
    if (!model.tensors.contains(name)) continue;  // It was the scale of an earlier one.
    join_loose_scale(model.tensors, name);
    Tensor& tensor = model.tensors.at(name);
    // An absent weight stays absent, and is an error unless a later step removes it.
    found |= tensor.is_absent();
    if (format_of(tensor) == nullptr) continue;
    tensor = with_context(name, [&] { return decoded(tensor, dtype); });
    found = true;
  }
  const auto is_quantized = [&](const auto& entry) {
    return format_of(entry.second) != nullptr || find_loose_scale(model.tensors, entry.first);
  };
  if (found && std::ranges::none_of(model.tensors, is_quantized))
    if (const size_t dropped = drop_leftover_scales(model.tensors))
      context.note(
          fmt::format("removed {} that only a quantized model uses, such as KV-cache scales",
                      count_of(dropped, "tensor")));
  if (!found && !context.optional)
    fail("no {} is quantized; leave the step out, or mark it `optional: true`",
         patterns != nullptr ? "tensor that matches" : "tensor");
  return model;
}

}  // namespace

Step dequantize_step() {
  return {"dequantize",
          "Decodes quantized weights",
          "bf16",
          Step::Form::KeysOrShort,
          {dtype_key("bf16"),
           {"tensors", Takes::Patterns, kOptional, "the weights to decode, if not all"}},
          apply_dequantize};
}

}  // namespace graftfs
