// The adapters that have an adapter_config.json: PEFT's and mlx-lm's.

#include "base/error.h"
#include "base/text.h"
#include "overlay/model/lora/adapter.h"
#include "overlay/model/lora/adapter_formats.h"
#include "overlay/source/file_names.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";

constexpr LoraRole kPeftRoles[] = {{".lora_A.weight", &AdaptedModule::a},
                                   {".lora_B.weight", &AdaptedModule::b},
                                   {".lora_B.bias", &AdaptedModule::bias},
                                   {".lora_embedding_A", &AdaptedModule::a, true},
                                   {".lora_embedding_B", &AdaptedModule::b, true},
                                   {".lora_magnitude_vector", &AdaptedModule::magnitude},
                                   {".lora_magnitude_vector.weight", &AdaptedModule::magnitude},
                                   {".trainable_tokens_delta", &AdaptedModule::token_rows}};

constexpr LoraRole kMlxRoles[] = {{".lora_a", &AdaptedModule::a},
                                  {".lora_b", &AdaptedModule::b},
                                  {".m", &AdaptedModule::magnitude}};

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

// Gives each tensor to its module. What has none of the roles replaces a tensor of the model.
void sort_adapter_tensors(LoraAdapter& adapter, const Tensors& tensors,
                          std::span<const LoraRole> roles) {
  const auto parameter_of = [](const std::string& key) { return key.substr(key.rfind('.') + 1); };
  const auto replacements_of = [&](const std::string& key) -> auto& {
    const size_t dot = key.rfind('.');
    if (dot == std::string::npos) fail("the adapter's '{}' belongs to no module; strip it", key);
    return adapter.module_at(key.substr(0, dot)).replacements;
  };
  std::vector<std::pair<std::string, NamedTensor>> trained, frozen;
  for (const auto& [name, tensor] : tensors) {
    const NamedTensor stored{name, tensor};
    std::string key = plain_adapter_key(name);
    if (adapter.add_factor(key, roles, stored)) continue;
    if (erase_name_part(key, "original_module")) {
      frozen.emplace_back(key, stored);
    } else if (erase_name_part(key, "modules_to_save")) {
      trained.emplace_back(key, stored);
    } else {
      erase_name_part(key, "base_layer");
      const auto [earlier, added] = replacements_of(key).emplace(parameter_of(key), stored);
      if (!added) refuse_adapter_twins(earlier->second, stored);
    }
  }
  // When PEFT saves the embeddings of a module to save, it also writes both halves of its
  // wrapper: the trained tensor a second time, and the frozen one that it replaces.
  for (const auto& [key, stored] : trained)
    replacements_of(key).insert_or_assign(parameter_of(key), stored);
  for (const auto& [key, stored] : frozen)
    if (!replacements_of(key).contains(parameter_of(key)))
      fail("the adapter has '{}' but not the trained tensor that replaces it", stored.name);
}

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

void check_lora_vectors(const AdaptedModule& module, const LoraOptions& options) {
  check_lora_vector(module, module.magnitude, "lora_magnitude_vector", "use_dora", options.dora);
  check_lora_vector(module, module.bias, "lora_B.bias", "lora_bias",
                    options.has_bias && !module.embedding);
}

bool has_adapter_config(const Checkpoint& source) {
  return source.files.contains(kAdapterConfigFile);
}

void read_peft_adapter(LoraAdapter& adapter, const Checkpoint& source,
                       const ModelLayout& /*layout*/) {
  const Json config = source.read_json(kAdapterConfigFile);
  adapter.options = with_context(kAdapterConfigFile, [&] { return LoraOptions(config); });
  sort_adapter_tensors(adapter, source.tensors, kPeftRoles);
  for (auto& [path, module] : adapter.modules) {
    flatten_convolution(module);
    if (check_factors(module)) check_lora_vectors(module, adapter.options);
  }
}

bool has_mlx_adapter_config(const Checkpoint& source) {
  const Json config = source.read_json(kAdapterConfigFile);
  return config.contains("lora_parameters") || config.contains("fine_tune_type");
}

// mlx-lm stores [inputs, rank] and [rank, outputs], and an embedding's rows are its inputs.
void turn_mlx_factors(AdaptedModule& module, const ModelLayout& layout) {
  if (!module.a || !module.b || module.a->tensor.shape().size() != 2 ||
      module.b->tensor.shape().size() != 2)
    return;
  if (layout.is_embedding(module.path + ".weight")) return std::swap(module.a, module.b);
  for (Tensor* factor : {&module.a->tensor, &module.b->tensor}) *factor = permute(*factor, {1, 0});
}

void read_mlx_adapter(LoraAdapter& adapter, const Checkpoint& source, const ModelLayout& layout) {
  const Json config = source.read_json(kAdapterConfigFile);
  adapter.options =
      with_context(kAdapterConfigFile, [&] { return LoraOptions(as_peft_config(config)); });
  sort_adapter_tensors(adapter, source.tensors, kMlxRoles);
  for (auto& [path, module] : adapter.modules) {
    turn_mlx_factors(module, layout);
    if (check_factors(module, true)) check_lora_vectors(module, adapter.options);
  }
}

}  // namespace

const AdapterFormat kPeftAdapter{
    .recognises = has_adapter_config,
    .read = read_peft_adapter,
    .scale_setting = "adapter_config.json: lora_alpha or alpha_pattern"};

const AdapterFormat kMlxAdapter{.recognises = has_mlx_adapter_config,
                                .read = read_mlx_adapter,
                                .scale_setting = "adapter_config.json: lora_parameters.scale",
                                .rounds_delta = true};

}  // namespace graftfs
