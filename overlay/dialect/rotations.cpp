#include "overlay/dialect/rotations.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/text.h"
#include "overlay/model/layout/experts.h"
#include "overlay/model/names.h"

namespace graftfs {
namespace {

// A manifest may spell a name with other wrappers than the weights do.
std::string unwrapped_module(std::string_view name) {
  while (name.starts_with("model.") || name.starts_with("language_model."))
    name.remove_prefix(name.find('.') + 1);
  return std::string(module_of(name));
}

class RotatedModules {
 public:
  explicit RotatedModules(const Json& manifest) {
    for (const Json& entry : value_at(manifest, "tensors"))
      modules_.insert(unwrapped_module(text_at(entry, "name")));
  }

  // Returns the listed module that the tensor is, or null. One name may stand for all experts.
  const std::string* find(std::string_view name) const {
    const std::string module = unwrapped_module(name);
    auto found = modules_.find(module);
    if (const auto expert = cut_at_expert(module); expert && found == modules_.end())
      found = modules_.find(std::string(parent_of(expert->prefix)).append(expert->rest));
    return found != modules_.end() ? &*found : nullptr;
  }

  const std::set<std::string>& all() const { return modules_; }

 private:
  std::set<std::string> modules_;
};

// Returns the name that the source gave a tensor. Null if it is computed, or another source's.
std::optional<std::string> name_in_source(const Checkpoint& model, const std::string& name,
                                          const Tensor& tensor) {
  // A manifest that the recipe brought describes the tensors as they are now.
  if (model.stored && model.files.find(kRotationsFile)->second.folder != model.stored->folder)
    return name;
  const Quantized* quantized = tensor.quantized();
  const DataPtr data = (quantized != nullptr ? quantized->parts.front().tensor : tensor).data();
  const auto* stored = dynamic_cast<const SourceData*>(data.get());
  if (stored == nullptr || !model.stored ||
      std::ranges::none_of(model.stored->shards, [&](const auto& shard) {
        return shard->file.get() == stored->as_span().value().file;
      }))
    return std::nullopt;
  std::string_view own = stored->tensor();
  if (quantized != nullptr)
    own.remove_suffix(std::min(own.size(), quantized->parts[0].suffix.size()));
  return std::string(own);
}

bool is_usual_rotation(const Json& entry) {
  const bool is_table = contains(text_at(entry, "name"), "embed_tokens");
  const std::string role = text_at(entry, "role");
  return value_at(entry, "axis") == -1 &&
         (is_table ? role == "inverse-after-lookup" : is_one_of(role, {"", "fold-before-matmul"}));
}

// Returns false unless the manifest is of the kind that llama.cpp reads.
bool read_rotation(const Json& manifest, Rotations& rotations) {
  const Json &size = value_at(manifest, "transform.block_size"),
             &version = value_at(manifest, "schema_version"),
             &entries = value_at(manifest, "tensors");
  const std::string mode = text_at(manifest, "transform.sign_mode");
  if (text_at(manifest, "kind") != "hadamard-weight-fold" ||
      text_at(manifest, "status") != "requires-matching-runtime" ||
      text_at(manifest, "transform.name") != "normalized-signed-sylvester-walsh-hadamard" ||
      (version != 1 && version != 2 && version != 3) || !size.is_number_unsigned() ||
      size > INT32_MAX || !std::has_single_bit(size.get<uint64_t>()) || !entries.is_array() ||
      !std::ranges::all_of(entries, is_usual_rotation))
    return false;
  rotations.block_size = size;
  if (mode != "explicit") return mode == "identity";
  for (const auto& [width, signs] : value_at(manifest, "signs").items()) {
    if (!signs.is_array() || parse_unsigned(width) != signs.size() ||
        !std::ranges::all_of(signs, [](const Json& sign) {
          return sign.is_number() && std::abs(sign.get<double>()) == 1;
        }))
      return false;
    rotations.signs.emplace(signs.size(), signs);
  }
  return !rotations.signs.empty();
}

}  // namespace

Rotations find_rotations(const Checkpoint& model, Diagnostics& diagnostics) {
  Rotations rotations;
  if (!model.files.contains(kRotationsFile)) return rotations;
  const Json manifest = model.read_json(kRotationsFile);
  if (!read_rotation(manifest, rotations)) {
    diagnostics.report(code::kRotatedWeights,
                       "{} describes a Hadamard rotation of a kind that llama.cpp does not know",
                       kRotationsFile);
    return {};
  }
  const RotatedModules listed(manifest);
  std::set<std::string> kinds;
  std::string changed;
  for (const auto& [name, tensor] : model.tensors) {
    if (tensor.shape().size() < 2) continue;
    const auto stored = name_in_source(model, name, tensor);
    if (!stored && changed.empty()) changed = name;
    if (const std::string* module = listed.find(stored.value_or(name))) {
      rotations.tensors.insert(name);
      kinds.insert(without_numbers(*module));
    }
  }
  if (!changed.empty())
    diagnostics.report(code::kRotatedWeights,
                       "{} lists weights with a Hadamard rotation, and cannot tell whether {} has "
                       "one, since a step changed it",
                       kRotationsFile, changed);
  // A step may have dropped some layers, or the MTP head.
  const auto stranger = std::ranges::find_if(listed.all(), [&](const std::string& module) {
    return !kinds.contains(without_numbers(module)) && !module.starts_with("mtp.");
  });
  if (stranger != listed.all().end())
    diagnostics.report(code::kRotatedWeights,
                       "{} gives a Hadamard rotation to '{:.200}', which the model does not have",
                       kRotationsFile, *stranger);
  return rotations;
}

void check_rotations(const Checkpoint& model, Diagnostics& diagnostics) {
  if (!model.files.contains(kRotationsFile)) return;
  const RotatedModules listed(model.try_read_json(kRotationsFile));
  for (const auto& [name, tensor] : model.tensors) {
    const auto stored = name_in_source(model, name, tensor);
    if (!stored || (listed.find(*stored) == nullptr) == (listed.find(name) == nullptr)) continue;
    diagnostics.report(code::kRotatedWeights,
                       "{} lists the weights with a Hadamard rotation by their old names, and is "
                       "wrong about {}; end with a GGUF scheme, or bring another with `files`",
                       kRotationsFile, name);
    return;
  }
}

}  // namespace graftfs
