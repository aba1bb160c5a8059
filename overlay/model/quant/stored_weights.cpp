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

// The parts of bitsandbytes' 4-bit weights extend the name of the codes, which may have any dtype.
std::vector<Tensors::iterator> parts_of_nibbles(Tensors& tensors, Tensors::iterator codes) {
  const auto next = std::next(codes);
  if (next == tensors.end() || !next->first.starts_with(codes->first) ||
      codes->second.quantized() != nullptr)
    return {};
  const std::string prefix = codes->first + ".";
  std::vector<Tensors::iterator> parts;
  for (auto other = tensors.lower_bound(prefix);
       other != tensors.end() && other->first.starts_with(prefix); ++other) {
    const std::string_view word = std::string_view(other->first).substr(prefix.size());
    if (is_one_of(word, {"absmax", "quant_map", "nested_absmax", "nested_quant_map"}) ||
        word.starts_with("quant_state."))
      parts.push_back(other);
  }
  return parts;
}

bool may_hold_codes(std::string_view name, const Tensor& tensor) {
  if (tensor.is_absent() || name.ends_with(".qweight")) return true;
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
    if (auto parts = parts_of_nibbles(tensors, entry); !parts.empty()) {
      parts.insert(parts.begin(), entry);
      weights.push_back({entry->first, std::move(parts)});
    } else if (may_hold_codes(entry->first, entry->second)) {
      if (auto stored = weight_with_codes(tensors, entry)) weights.push_back(std::move(*stored));
    }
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
      if (const bool in_bytes = name.ends_with(".SCB");
          in_bytes || contains(name, ".quant_state.bitsandbytes__"))
        return {QuantMethod::Bitsandbytes,
                "bitsandbytes",
                {{"quant_method", "bitsandbytes"},
                 {"load_in_4bit", !in_bytes},
                 {"load_in_8bit", in_bytes},
                 {"bnb_4bit_quant_type", name.ends_with("nf4") ? "nf4" : "fp4"}},
                nullptr};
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

// ComfyUI's NVFP4 has the names of ModelOpt's, and other bytes. Only its marks tell them apart.
bool is_by_comfy(const Checkpoint& checkpoint) {
  const auto has_mark = [](const auto& shard) {
    return shard->metadata.contains("_quantization_metadata");
  };
  return (checkpoint.stored && std::ranges::any_of(checkpoint.stored->shards, has_mark)) ||
         std::ranges::any_of(checkpoint.tensors, [](const auto& entry) {
           return entry.first.ends_with(".comfy_quant");
         });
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
  std::shared_ptr<std::map<std::string, std::string>> states;
  if (lists_only_exceptions(declaration.method))
    declaration.written_for = states = std::make_shared<std::map<std::string, std::string>>();
  const bool has_comfy_marks = is_by_comfy(checkpoint);
  Recognizer recognizer(std::move(declaration)),
      comfy({QuantMethod::Other, "ComfyUI's own formats, except E4M3"});
  for (const StoredWeight& stored : weights) {
    const Tensor& codes = stored.members.front()->second;
    const bool is_comfys = has_comfy_marks && stored.members.size() > 1 && !codes.is_absent() &&
                           codes.dtype() != Dtype::F8_E4M3;
    std::optional<Tensor> weight = join_weight(stored, is_comfys ? comfy : recognizer);
    if (!weight) continue;
    auto next = tensors.end();
    for (const auto& member : stored.members) next = tensors.erase(member);
    const size_t count = tensors.size();
    tensors.emplace_hint(next, stored.name, std::move(*weight));
    if (tensors.size() == count)
      fail("{} is stored both quantized and not; the checkpoint is damaged", stored.name);
  }
  if (states)
    for (const auto& [name, tensor] : tensors)
      states->emplace_hint(states->end(), name, stored_state(tensor));
}

void refuse_unknown_quantization(const Checkpoint& checkpoint) {
  const Declaration declaration = read_declaration(checkpoint);
  if (declaration.method == QuantMethod::Other)
    fail(
        "the model is quantized with {}, which graftfs can move but not decode; start from the "
        "unquantized model",
        declaration.name);
  if (declaration.layout != ColumnLayout::Awq) return;
  // In some families AWQ divides an activation by these, and has multiplied the next weight.
  for (const auto& [name, tensor] : checkpoint.tensors)
    if (name.ends_with(".scales") && !tensor.is_absent() && tensor.shape().size() == 1)
      fail(
          "{} scales an activation, which only AWQ's loaders do, so graftfs can move this model "
          "but not decode it; start from the unquantized model",
          name);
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
  const std::string_view module = module_of(name);
  std::vector<QuantizedPart> parts{{name.substr(module.size()), tensors.at(name)}};
  for (const std::string& other : scale_neighbours(tensors, name))
    parts.insert(other == *scale ? parts.begin() + 1 : parts.end(),
                 {other.substr(module.size()), tensors.extract(other).mapped()});
  tensors.at(name) = Recognizer({}).join(module, std::move(parts));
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
