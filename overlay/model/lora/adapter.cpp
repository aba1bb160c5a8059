#include "overlay/model/lora/adapter.h"

#include "base/error.h"
#include "overlay/model/lora/adapter_formats.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {

LoraAdapter::LoraAdapter(const Checkpoint& source, const ModelLayout& layout)
    : format(&adapter_format_of(source)) {
  format->read(*this, source, layout);
  if (modules.empty()) fail("the adapter holds no tensors");
}

void LoraAdapter::place(const Checkpoint& model, const PartChoice& choice,
                        Diagnostics& diagnostics) {
  if (format->place != nullptr)
    format->place(*this, model, choice, diagnostics);
  else if (!choice.part.empty())
    fail(
        "`part` is for the single files of Diffusers and kohya, and this adapter is for one model");
}

AdaptedModule& LoraAdapter::module_at(const std::string& path) {
  AdaptedModule& module = modules[path];
  module.path = path;
  return module;
}

bool LoraAdapter::add_factor(const std::string& key, std::span<const LoraRole> roles,
                             const NamedTensor& stored) {
  for (const LoraRole& role : roles) {
    if (!key.ends_with(role.suffix)) continue;
    if (!is_plain_float(stored.tensor.dtype()))
      fail("the adapter's '{}' is {}; it must be BF16, F16 or F32", stored.name,
           dtype_name(stored.tensor.dtype()));
    AdaptedModule& module = module_at(key.substr(0, key.size() - role.suffix.size()));
    std::optional<NamedTensor>& slot = module.*role.slot;
    if (slot) refuse_adapter_twins(*slot, stored);
    slot = stored;
    module.embedding |= role.embedding;
    return true;
  }
  return false;
}

void refuse_adapter_twins(const NamedTensor& first, const NamedTensor& second) {
  fail("the adapter's '{}' and '{}' are two names for one tensor; strip one", first.name,
       second.name);
}

void flatten_convolution(AdaptedModule& module) {
  if (!module.a || !module.b) return;
  Tensor &a = module.a->tensor, &b = module.b->tensor;
  if (a.shape().size() < 3 || a.shape().size() != b.shape().size() || a.shape()[0] == 0 ||
      element_count(b.shape()) != b.shape()[0] * b.shape()[1])
    return;
  module.convolution = true;
  a = reshape(a, {a.shape()[0], element_count(a.shape()) / a.shape()[0]});
  b = reshape(b, {b.shape()[0], b.shape()[1]});
  if (module.magnitude)
    module.magnitude->tensor =
        reshape(module.magnitude->tensor, {element_count(module.magnitude->tensor.shape())});
}

bool check_factors(const AdaptedModule& module, bool may_be_stacks) {
  if (!module.a || !module.b) {
    for (const auto* stray : {&module.a, &module.b, &module.bias, &module.magnitude})
      if (*stray)
        fail("the adapter has '{}' but no lora_{} for that module", (*stray)->name,
             module.a ? 'B' : 'A');
    return false;
  }
  const Shape &a = module.a->tensor.shape(), &b = module.b->tensor.shape();
  const bool stacks = may_be_stacks && a.size() == 3 && b.size() == 3 && a[0] == b[0];
  if (stacks ? a[1] != b[2] : a.size() != 2 || b.size() != 2 || a[0] != b[1])
    fail("the adapter's '{}' is {} and '{}' is {}; they must be [rank, inputs] and [outputs, rank]",
         module.a->name, shape_text(a), module.b->name, shape_text(b));
  return true;
}

}  // namespace graftfs
