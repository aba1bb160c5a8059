#include <string>

#include "overlay/model/quant/changes.h"
#include "overlay/model/quant/decoded.h"
#include "overlay/model/quant/units.h"
#include "overlay/steps/floats.h"
#include "overlay/steps/selection.h"

namespace graftfs {
namespace {

Checkpoint apply_dequantize(Checkpoint model, const Node& arguments, StepContext& context) {
  const Dtype dtype = target_dtype(arguments);
  refuse_unknown_quantization(model);

  bool found = false;
  const auto decode_weight = [&](const std::string& name, Tensor& tensor) {
    // An absent weight stays absent, and is an error unless a later step removes it.
    found |= tensor.is_absent();
    if (format_of(tensor) == nullptr) return;
    tensor = with_context(name, [&] { return decoded(tensor, dtype); });
    found = true;
  };
  const Node* patterns = arguments.find("tensors");
  if (patterns != nullptr)
    for (const std::string& name : select_tensors(model.tensors, *patterns, context))
      decode_weight(name, model.tensors.at(name));
  else
    for (auto& [name, tensor] : model.tensors) decode_weight(name, tensor);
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
