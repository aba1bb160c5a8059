#include "overlay/model/quant/stored_weights.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "overlay/model/names.h"
#include "overlay/model/quant/forms.h"

namespace graftfs {
namespace {

// Whatever extends the name `.weight` belongs to the weight too, even if no form lists it.
bool is_companion_suffix(std::string_view suffix) {
  if (const auto role = role_of_suffix(suffix)) return role != PartRole::Codes;
  return suffix.starts_with(".weight.") ||
         (suffix.starts_with(".weight_") && suffix.rfind('.') == 0);
}

bool may_hold_codes(const Tensor& tensor) {
  if (tensor.is_absent()) return true;
  const Dtype dtype = tensor.dtype();
  return tensor.quantized() == nullptr &&
         (dtype_bits(dtype) <= 8 || dtype == Dtype::I32 || dtype == Dtype::U32) &&
         dtype != Dtype::BOOL;
}

// The stored tensors of one quantized weight.
struct StoredWeight {
  std::string name;                        // The joined weight's name.
  std::vector<Tensors::iterator> members;  // The codes come first.
};

std::optional<StoredWeight> weight_with_codes(Tensors& tensors, Tensors::iterator codes) {
  const std::string_view name = codes->first;
  if (const size_t dot = name.rfind('.');
      dot != name.npos && role_of_suffix(name.substr(dot)) == PartRole::Codes) {
    const std::string prefix(name.substr(0, dot + 1));
    StoredWeight stored{prefix + "weight", {codes}};
    for (auto other = tensors.lower_bound(prefix);
         other != tensors.end() && other->first.starts_with(prefix); ++other)
      if (is_companion_suffix(std::string_view(other->first).substr(prefix.size() - 1)))
        stored.members.push_back(other);
    return stored;
  }
  // Stacked experts are parameters, not modules, so their scales follow an underscore.
  const bool blocks = name.ends_with("_blocks");
  const std::string stem(blocks ? name.substr(0, name.rfind('_')) : name);
  if (stem.ends_with(".weight")) return std::nullopt;
  const auto scales = tensors.find(stem + (blocks ? "_scales" : "_scale_inv"));
  if (scales == tensors.end()) return std::nullopt;
  return StoredWeight{stem, {codes, scales}};
}

std::vector<StoredWeight> find_stored_weights(Tensors& tensors) {
  std::vector<StoredWeight> weights;
  for (auto entry = tensors.begin(); entry != tensors.end(); ++entry) {
    if (!may_hold_codes(entry->second)) continue;
    if (auto stored = weight_with_codes(tensors, entry)) weights.push_back(std::move(*stored));
  }
  return weights;
}

// A single file brings no config, but some layouts can only mean one thing.
Declaration implied_declaration(const std::vector<StoredWeight>& weights) {
  for (const StoredWeight& stored : weights) {
    for (const auto& member : stored.members) {
      const auto& [name, tensor] = *member;
      if (name.ends_with("_blocks"))
        return {QuantMethod::Mxfp4, "mxfp4", {{"quant_method", "mxfp4"}}, nullptr};
      const bool power_scale =
          name.ends_with(".scale") && !tensor.is_absent() && tensor.dtype() == Dtype::F8_E8M0;
      if (!power_scale && !name.ends_with("_scale_inv")) continue;
      Json config{{"quant_method", "fp8"},
                  {"fmt", "e4m3"},
                  {"activation_scheme", "dynamic"},
                  {"weight_block_size", {128, 128}}};
      if (power_scale) config["scale_fmt"] = "ue8m0";
      return {QuantMethod::Fp8, "fp8", std::move(config), nullptr};
    }
  }
  return {};
}

// Returns null for an integer or FP8 tensor that is not quantized, since it has no scales.
std::optional<Tensor> join_weight(const StoredWeight& stored, Recognizer& recognizer) {
  for (const auto& member : stored.members)
    if (member->second.is_absent()) return member->second;
  const auto& [name, codes] = *stored.members.front();
  const bool declared = recognizer.method() != QuantMethod::Undeclared;
  if (stored.members.size() == 1 && name == stored.name && (!declared || codes.shape().size() < 2))
    return std::nullopt;

  const std::string_view module = module_of(stored.name);
  std::vector<QuantizedPart> parts;
  parts.reserve(stored.members.size());
  for (const auto& member : stored.members)
    parts.push_back({member->first.substr(module.size()), member->second});
  return recognizer.join(module, std::move(parts));
}

// Codes and companions can be claimed twice only by names that no quantizer writes.
void refuse_shared_members(const std::vector<StoredWeight>& weights) {
  std::vector<const std::string*> names;
  for (const StoredWeight& stored : weights)
    for (const auto& member : stored.members) names.push_back(&member->first);
  std::ranges::sort(names);
  if (const auto twice = std::ranges::adjacent_find(names); twice != names.end())
    fail("{} belongs to two quantized weights; the checkpoint is damaged", **twice);
}

// For a plain FP8 weight, lists the tensors beside it that have "scale" in their last component.
std::vector<std::string> scale_neighbours(const Tensors& tensors, const std::string& name) {
  const Tensor& codes = tensors.at(name);
  if (!is_plain(codes) || !dtype_name(codes.dtype()).starts_with("F8_") || codes.shape().size() < 2)
    return {};
  const std::string lead =
      name.ends_with(".weight") ? std::string(module_of(name)) + "." : name + "_";
  std::vector<std::string> found;
  for (auto other = tensors.lower_bound(lead);
       other != tensors.end() && other->first.starts_with(lead); ++other)
    if (const std::string_view word = std::string_view(other->first).substr(lead.size());
        contains(word, "scale") && !contains(word, "."))
      found.push_back(other->first);
  return found;
}

bool is_cache_scale(std::string_view name) {
  return is_one_of(leaf_of(name), {"k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale",
                                   "k_zero_point", "v_zero_point"}) &&
         contains(name, "att");
}

}  // namespace

void group_quantized(Checkpoint& checkpoint) {
  Tensors& tensors = checkpoint.tensors;
  const std::vector<StoredWeight> weights = find_stored_weights(tensors);
  if (weights.empty()) return;
  refuse_shared_members(weights);
  Declaration declaration = read_declaration(checkpoint);
  if (declaration.method == QuantMethod::Undeclared) declaration = implied_declaration(weights);
  Recognizer recognizer(std::move(declaration));
  for (const StoredWeight& stored : weights) {
    std::optional<Tensor> weight = join_weight(stored, recognizer);
    if (!weight) continue;
    auto next = tensors.end();
    for (const auto& member : stored.members) next = tensors.erase(member);
    const size_t count = tensors.size();
    tensors.emplace_hint(next, stored.name, std::move(*weight));
    if (tensors.size() == count)
      fail("{} is stored both quantized and not; the checkpoint is damaged", stored.name);
  }
}

void refuse_unknown_quantization(const Checkpoint& checkpoint) {
  const Declaration declaration = read_declaration(checkpoint);
  if (declaration.method == QuantMethod::Other)
    fail(
        "the model is quantized with {}, which graftfs can move but not decode; start from the "
        "unquantized model",
        declaration.name);
}

std::optional<std::string> find_loose_scale(const Tensors& tensors, const std::string& name) {
  for (std::string& other : scale_neighbours(tensors, name))
    if (!contains_any(leaf_of(other), {"input", "output", "act"}) && !is_cache_scale(other))
      return std::move(other);
  return std::nullopt;
}

void join_loose_scale(Tensors& tensors, const std::string& name) {
  const std::optional<std::string> scale = find_loose_scale(tensors, name);
  if (!scale) return;
  // A scale with any other name might be a divisor.
  if (!is_one_of(leaf_of(*scale), {"scale_weight", "weight_scale"}) && *scale != name + "_scale")
    fail(
        "{} may scale {}, but graftfs cannot tell how; if it multiplies, rename it to weight_scale",
        *scale, name);
  const std::vector<std::string> neighbours = scale_neighbours(tensors, name);
  Tensor& weight = tensors.at(name);
  weight = Recognizer({}).join(module_of(name),
                               {{".weight", weight}, {".weight_scale", tensors.at(*scale)}});
  for (const std::string& other : neighbours) tensors.erase(other);
}

size_t drop_leftover_scales(Tensors& tensors) {
  return std::erase_if(tensors, [](const auto& entry) {
    const auto& [name, tensor] = entry;
    // ComfyUI marks a file or a layer as scaled with these.
    if (is_one_of(leaf_of(name), {"scaled_fp8", "comfy_quant"})) return true;
    return is_cache_scale(name) && !tensor.is_absent() && element_count(tensor.shape()) == 1;
  });
}

}  // namespace graftfs
