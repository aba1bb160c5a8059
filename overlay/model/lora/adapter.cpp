#include "overlay/model/lora/adapter.h"

#include <array>

#include "base/error.h"
#include "base/text.h"
#include "overlay/source/file_names.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";

struct LoraRole {
  std::string_view suffix;
  std::optional<NamedTensor> AdaptedModule::*slot;
  bool embedding = false, mlx = false;
};

constexpr std::array kLoraRoles = {
    LoraRole{".lora_A.weight", &AdaptedModule::a},
    LoraRole{".lora_B.weight", &AdaptedModule::b},
    LoraRole{".lora_B.bias", &AdaptedModule::bias},
    LoraRole{".lora_embedding_A", &AdaptedModule::a, true},
    LoraRole{".lora_embedding_B", &AdaptedModule::b, true},
    LoraRole{".lora_magnitude_vector", &AdaptedModule::magnitude},
    LoraRole{".lora_magnitude_vector.weight", &AdaptedModule::magnitude},
    LoraRole{".trainable_tokens_delta", &AdaptedModule::token_rows},
    LoraRole{".lora_a", &AdaptedModule::a, false, true},
    LoraRole{".lora_b", &AdaptedModule::b, false, true},
    LoraRole{".m", &AdaptedModule::magnitude, false, true},
};

Json read_lora_config(const Checkpoint& source) {
  if (!source.files.contains(kAdapterConfigFile))
    fail("the adapter has no {}; name the folder that PEFT saved", kAdapterConfigFile);
  return source.read_json(kAdapterConfigFile);
}

// Removes a whole dot-separated part, other than the first. Returns whether it was there.
bool erase_name_part(std::string& name, std::string_view part) {
  const size_t at = (name + ".").rfind(fmt::format(".{}.", part));
  if (at == std::string::npos) return false;
  name.erase(at, part.size() + 1);
  return true;
}

// Returns a key as PEFT's save_pretrained writes it, without the prefix that wraps the model.
std::string plain_adapter_key(std::string_view stored) {
  std::string key(stored.starts_with(kPeftPrefix) ? stored.substr(kPeftPrefix.size()) : stored);
  if (contains_any(key, {".lora_", ".modules_to_save.", ".trainable_tokens_delta"}))
    erase_name_part(key, "default");
  erase_name_part(key, "token_adapter");
  return key;
}

class AdapterSorter {
 public:
  explicit AdapterSorter(LoraAdapter& adapter) : adapter_(adapter) {}

  void add(const NamedTensor& stored) {
    std::string key = plain_adapter_key(stored.name);
    for (const LoraRole& role : kLoraRoles)
      if (role.mlx == adapter_.from_mlx && key.ends_with(role.suffix))
        return add_factor(key.substr(0, key.size() - role.suffix.size()), role, stored);

    if (erase_name_part(key, "original_module")) {
      frozen_.emplace_back(key, stored.name);
    } else if (erase_name_part(key, "modules_to_save")) {
      trained_.emplace_back(key, stored);
    } else {
      erase_name_part(key, "base_layer");
      const auto [earlier, added] = replacements_of(key).emplace(parameter_of(key), stored);
      if (!added) refuse_twins(earlier->second, stored);
    }
  }

  // When PEFT saves the embeddings of a module to save, it also writes both halves of its
  // wrapper: the trained tensor a second time, and the frozen one that it replaces.
  void finish() {
    for (const auto& [key, stored] : trained_)
      replacements_of(key).insert_or_assign(parameter_of(key), stored);
    for (const auto& [key, name] : frozen_)
      if (!replacements_of(key).contains(parameter_of(key)))
        fail("the adapter has '{}' but not the trained tensor that replaces it", name);
  }

 private:
  static std::string parameter_of(const std::string& key) { return key.substr(key.rfind('.') + 1); }

  [[noreturn]] static void refuse_twins(const NamedTensor& first, const NamedTensor& second) {
    fail("the adapter's '{}' and '{}' are two names for one tensor; strip one", first.name,
         second.name);
  }

  AdaptedModule& module_at(const std::string& path) {
    AdaptedModule& module = adapter_.modules[path];
    module.path = path;
    return module;
  }

  std::map<std::string, NamedTensor>& replacements_of(const std::string& key) {
    const size_t dot = key.rfind('.');
    if (dot == std::string::npos) fail("the adapter's '{}' belongs to no module; strip it", key);
    return module_at(key.substr(0, dot)).replacements;
  }

  void add_factor(const std::string& path, const LoraRole& role, const NamedTensor& stored) {
    if (!is_plain_float(stored.tensor.dtype()))
      fail("the adapter's '{}' is {}; it must be BF16, F16 or F32", stored.name,
           dtype_name(stored.tensor.dtype()));
    AdaptedModule& module = module_at(path);
    std::optional<NamedTensor>& slot = module.*role.slot;
    if (slot) refuse_twins(*slot, stored);
    slot = stored;
    module.embedding |= role.embedding;
  }

  LoraAdapter& adapter_;
  std::vector<std::pair<std::string, NamedTensor>> trained_;
  std::vector<std::pair<std::string, std::string>> frozen_;
};

// The vector must have one value for each output, and be present exactly when `option` is on.
void check_lora_vector(const AdaptedModule& module, const std::optional<NamedTensor>& vector,
                       std::string_view suffix, std::string_view option, bool wanted) {
  if (!vector && wanted)
    fail("{} sets {}, but the adapter has no '{}.{}'", kAdapterConfigFile, option, module.path,
         suffix);
  if (!vector) return;
  if (!wanted)
    fail("the adapter's '{}' would be unused, since {} does not set {}", vector->name,
         kAdapterConfigFile, option);
  const Shape outputs{module.b->tensor.shape()[0]};
  if (vector->tensor.shape() != outputs)
    fail("the adapter's '{}' is {}, but its module needs {}", vector->name,
         shape_text(vector->tensor.shape()), shape_text(outputs));
}

// mlx-lm stores [inputs, rank] and [rank, outputs], and an embedding's rows are its inputs.
void turn_mlx_factors(AdaptedModule& module, const ModelLayout& layout) {
  if (!module.a || !module.b || module.a->tensor.shape().size() != 2 ||
      module.b->tensor.shape().size() != 2)
    return;
  if (layout.is_embedding(module.path + ".weight")) return std::swap(module.a, module.b);
  for (Tensor* factor : {&module.a->tensor, &module.b->tensor}) *factor = permute(*factor, {1, 0});
}

// A convolution's B is 1 by 1, so its A is a matrix over the inputs and the kernel together.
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

void check_adapted_module(const AdaptedModule& module, const LoraAdapter& adapter) {
  const LoraOptions& options = adapter.options;
  if (!module.a || !module.b) {
    for (const auto* stray : {&module.a, &module.b, &module.bias, &module.magnitude})
      if (*stray)
        fail("the adapter has '{}' but no lora_{} for that module", (*stray)->name,
             module.a ? 'B' : 'A');
    return;
  }
  const Shape &a = module.a->tensor.shape(), &b = module.b->tensor.shape();
  const bool stacks = adapter.from_mlx && a.size() == 3 && b.size() == 3 && a[0] == b[0];
  if (stacks ? a[1] != b[2] : a.size() != 2 || b.size() != 2 || a[0] != b[1])
    fail("the adapter's '{}' is {} and '{}' is {}; they must be [rank, inputs] and [outputs, rank]",
         module.a->name, shape_text(a), module.b->name, shape_text(b));
  check_lora_vector(module, module.magnitude, "lora_magnitude_vector", "use_dora", options.dora);
  check_lora_vector(module, module.bias, "lora_B.bias", "lora_bias",
                    options.has_bias && !module.embedding);
}

}  // namespace

LoraAdapter::LoraAdapter(const Checkpoint& source, const ModelLayout& layout)
    : from_mlx(is_mlx_adapter_config(read_lora_config(source))),
      options(from_mlx ? as_peft_config(read_lora_config(source)) : read_lora_config(source)) {
  if (source.tensors.empty()) fail("the adapter holds no tensors");
  AdapterSorter sorter(*this);
  for (const auto& [name, tensor] : source.tensors) sorter.add({name, tensor});
  sorter.finish();
  for (auto& [path, module] : modules) {
    if (from_mlx)
      turn_mlx_factors(module, layout);
    else
      flatten_convolution(module);
    check_adapted_module(module, *this);
  }
}

}  // namespace graftfs
