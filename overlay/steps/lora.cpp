#include <string>
#include <utility>
#include <vector>

#include "base/text.h"
#include "overlay/model/lora/adapter.h"
#include "overlay/model/lora/merge.h"
#include "overlay/model/lora/orientation.h"
#include "overlay/model/lora/ties.h"
#include "overlay/steps/floats.h"
#include "overlay/steps/numbers.h"
#include "overlay/steps/selection.h"

namespace graftfs {
namespace {

void rename_adapter_modules(LoraAdapter& adapter, const Node& mapping, StepContext& context) {
  // Modules stand in as tensors, so that patterns match and complain as in every other step.
  Tensors paths;
  for (const auto& [path, module] : adapter.modules)
    paths.emplace(path, module.any_tensor().tensor);
  decltype(adapter.modules) renamed;
  for (const auto& [from, to] : map_names(paths, mapping, context))
    if (!renamed.emplace(to, std::move(adapter.modules.extract(from).mapped())).second)
      mapping.refuse("two modules of the adapter would be called '{}'", to);
  adapter.modules.merge(renamed);
  if (!renamed.empty())
    mapping.refuse("two modules of the adapter would be called '{}'", renamed.begin()->first);
}

Tensor& adapter_target(Tensors& tensors, const std::string& name, const NamedTensor& user) {
  if (const auto found = tensors.find(name); found != tensors.end()) return found->second;
  const auto nearest = closest_keys(name, tensors, 1);
  fail(
      "the adapter's '{}' would be unused, since the model has no '{}'{}; map modules with "
      "`rename`",
      user.name, name, nearest.empty() ? "" : fmt::format(" (the closest is '{}')", nearest[0]));
}

// PEFT loads a saved tensor into the model's own, so the model's dtype holds.
Tensor replacement_for(const Tensor& original, const NamedTensor& saved) {
  if (saved.tensor.shape() != original.shape())
    fail("it is {}, but the adapter's '{}' is {}; if the vocabulary grew, `resize` it first",
         shape_text(original.shape()), saved.name, shape_text(saved.tensor.shape()));
  if (saved.tensor.dtype() == original.dtype()) return saved.tensor;
  if (!is_plain_float(saved.tensor.dtype()) || !is_plain_float(original.dtype()))
    fail("it is {}, but the adapter's '{}' is {}", dtype_name(original.dtype()), saved.name,
         dtype_name(saved.tensor.dtype()));
  return cast_tensor(saved.tensor, original.dtype());
}

void replace_saved_tensors(Tensors& tensors, const LoraAdapter& adapter, StepContext& context) {
  size_t replaced = 0;
  for (const auto& [path, module] : adapter.modules) {
    for (const auto& entry : module.replacements) {
      const std::string name = path + "." + entry.first;
      const NamedTensor& saved = entry.second;
      if (!tensors.contains(name) && adapter.options.adds_task_head &&
          adapter.options.saves(module.path)) {
        add_tensor(tensors, name, saved.tensor);
        context.note(fmt::format("added {}; the config must name its task's class", name));
        continue;
      }
      Tensor& tensor = adapter_target(tensors, name, saved);
      tensor = with_context(name, [&] { return replacement_for(tensor, saved); });
      ++replaced;
    }
  }
  if (replaced > 0) context.note(fmt::format("replaced {}", count_of(replaced, "tensor")));
}

// A target of arithmetic.
Tensor& float_target(Tensors& tensors, const std::string& name, const NamedTensor& user) {
  Tensor& tensor = adapter_target(tensors, name, user);
  with_context(name, [&] {
    if (tensor.data() && !is_plain_float(tensor.dtype()))
      fail("it is {}, but an adapter merges only into BF16, F16 or F32",
           dtype_name(tensor.dtype()));
  });
  return tensor;
}

void merge_adapter(Tensors& tensors, const LoraAdapter& adapter, double strength, const Node& where,
                   StepContext& context) {
  const LoraOrientation orientation(tensors, adapter);
  size_t merged = 0;
  for (const auto& [path, module] : adapter.modules) {
    if (!module.a || !module.b) continue;
    const std::string name = path + ".weight";
    Tensor& weight = float_target(tensors, name, *module.a);
    LoraDelta delta{.a = module.a->tensor,
                    .b = module.b->tensor,
                    .scale = to_f32(adapter.options.scale_of(module.path) * strength, where),
                    .transposed = orientation.is_transposed(path, module),
                    .round_delta = module.embedding};
    if (module.magnitude) delta.magnitude = module.magnitude->tensor;
    weight = with_context(name, [&] { return merge_lora_weight(weight, delta); });
    ++merged;

    if (!module.bias) continue;
    Tensor& bias = float_target(tensors, path + ".bias", *module.bias);
    if (bias.shape() != module.bias->tensor.shape())
      fail("'{}.bias' is {}, but the adapter's '{}' is {}", path, shape_text(bias.shape()),
           module.bias->name, shape_text(module.bias->tensor.shape()));
    bias = merge_lora_bias(bias, module.bias->tensor, delta.scale);
  }
  context.note(fmt::format("merged {} into {}", adapter.options.dora ? "DoRA" : "LoRA",
                           count_of(merged, "weight")));
}

Checkpoint apply_lora(Checkpoint model, const Node& arguments, StepContext& context) {
  const double strength = arguments.at("scale").number();
  LoraAdapter adapter(context.load(arguments.at("from"), {.kind = LoadRequest::Kind::Adapter}));
  if (const Node* rename = arguments.find("rename"))
    rename_adapter_modules(adapter, *rename, context);
  if (untie_for_adapter(model, adapter))
    context.note("untied the output head from the embedding, since the adapter changes one");
  replace_saved_tensors(model.tensors, adapter, context);
  merge_adapter(model.tensors, adapter, strength, arguments, context);
  return model;
}

}  // namespace

Step lora_step() {
  return {"lora",
          "Merges a PEFT adapter",
          "{from: ./adapter, scale: 0.5}",
          Step::Form::KeysOrShort,
          {{"from", Takes::Source, kRequired, "the adapter"},
           {"scale", Takes::Number, "1", "a factor for lora_alpha"},
           {"rename", Takes::Renames, kOptional, "maps the adapter's module paths to the model's"}},
          apply_lora};
}

}  // namespace graftfs
