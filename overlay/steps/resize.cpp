#include <algorithm>
#include <string>
#include <utility>

#include "overlay/model/layout/vocabulary.h"
#include "overlay/recipe/numbers.h"
#include "overlay/recipe/selection.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

Tensor resize_tensor(const Tensor& tensor, size_t axis, uint64_t size) {
  Shape padding = tensor.shape();
  if (size <= padding[axis]) return cut(tensor, axis, 0, size);
  padding[axis] = size - padding[axis];
  return concatenate({tensor, zeros(tensor.dtype(), std::move(padding))}, axis);
}

// The config follows once no embedding or head has the old size, which may take several steps.
void update_vocabulary_size(const Tensors& before, Checkpoint& model, uint64_t size,
                            const Node& where, StepContext& context) {
  const Architecture architecture(model);
  const auto spans = [&](const auto& entry) { return spans_vocabulary(architecture, entry); };
  if (std::ranges::none_of(before, spans) || std::ranges::any_of(model.tensors, spans)) return;
  for (const std::string& warning : set_vocabulary_size(model, size)) context.warn(where, warning);
  context.note(fmt::format("vocab_size is now {}", size));
}

Checkpoint apply_resize(Checkpoint model, const Node& arguments, StepContext& context) {
  const int64_t axis = arguments.at("axis").integer();
  const uint64_t size = side_of(arguments.at("size"));

  Tensors before;
  for (const std::string& name : select_tensors(model.tensors, arguments.at("tensors"), context)) {
    Tensor& tensor = model.tensors.at(name);
    before.emplace(name, tensor);
    tensor = with_context(name, [&] {
      tensor.data();  // Refuses a quantized weight.
      return resize_tensor(tensor, resolve_axis(tensor.shape(), axis), size);
    });
  }
  update_vocabulary_size(before, model, size, arguments, context);
  return model;
}

}  // namespace

Step resize_step() {
  return {"resize",
          "Cuts an axis, or pads it with zeros",
          "{tensors: lm_head.weight, size: 152064}",
          Step::Form::Keys,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to change"},
           {"size", Takes::Integer, kRequired, "the new length of the axis"},
           {"axis", Takes::Integer, "0", "the axis, counted from the end if negative"}},
          apply_resize};
}

}  // namespace graftfs
