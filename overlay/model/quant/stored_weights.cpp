#include "overlay/model/quant/stored_weights.h"
#include <algorithm>
#include <array>
#include <optional>
#include "base/error.h"
#include "overlay/model/names.h"
#include "overlay/model/quant/config_update.h"
#include "overlay/model/quant/recognize.h"

namespace graftfs {
namespace {

// Beside these, whatever extends the name `.weight` belongs to the weight.
constexpr std::array<std::string_view, 15> kCompanionSuffixes{".scale",
                                                              ".scales",
                                                              ".biases",
                                                              ".global_scale",
                                                              ".qzeros",
                                                              ".g_idx",
                                                              ".SCB",
                                                              ".input_scale",
                                                              ".input_scale_ub",
                                                              ".input_zero_point",
                                                              ".activation_scale",
                                                              ".input_global_scale",
                                                              ".output_scale",
                                                              ".output_zero_point",
                                                              ".pre_quant_scale"};

bool is_companion_suffix(std::string_view suffix) {
  if (suffix.starts_with(".weight_")) return suffix.rfind('.') == 0 && suffix != ".weight_packed";
  return suffix.starts_with(".weight.") ||
         std::ranges::find(kCompanionSuffixes, suffix) != kCompanionSuffixes.end();
}

bool may_hold_codes(const Tensor& tensor) {
  if (tensor.is_absent()) return true;
  const Dtype dtype = tensor.dtype();
  return tensor.quantized() == nullptr &&
         (dtype_bits(dtype) <= 8 || dtype == Dtype::I32 || dtype == Dtype::U32) &&
         dtype != Dtype::BOOL;
}

// The stored tensors of one quantized weight.
struct StoredUnit {
  std::string name;                        // What the weight answers to.
  std::vector<Tensors::iterator> members;  // The codes come first.
};

std::optional<StoredUnit> unit_with_codes(Tensors& tensors, Tensors::iterator codes) {
  const std::string_view name = codes->first;
  for (const std::string_view suffix : {".weight", ".weight_packed", ".qweight"}) {
    if (!name.ends_with(suffix)) continue;
    const std::string prefix(name.substr(0, name.size() - suffix.size() + 1));
    StoredUnit unit{prefix + "weight", {codes}};
    for (auto other = tensors.lower_bound(prefix);
         other != tensors.end() && other->first.starts_with(prefix); ++other)
      if (is_companion_suffix(std::string_view(other->first).substr(prefix.size() - 1)))
        unit.members.push_back(other);
    return unit;
  }
  // Stacked experts are parameters, not modules, so their scales follow an underscore.
  const bool blocks = name.ends_with("_blocks");
  const std::string stem(blocks ? name.substr(0, name.rfind('_')) : name);
  if (stem.ends_with(".weight")) return std::nullopt;
  const auto scales = tensors.find(stem + (blocks ? "_scales" : "_scale_inv"));
  if (scales == tensors.end()) return std::nullopt;
  return StoredUnit{stem, {codes, scales}};
}

std::vector<StoredUnit> find_stored_units(Tensors& tensors) {
  std::vector<StoredUnit> units;
  for (auto entry = tensors.begin(); entry != tensors.end(); ++entry) {
    if (!may_hold_codes(entry->second)) continue;
    if (auto unit = unit_with_codes(tensors, entry)) units.push_back(std::move(*unit));
  }
  return units;
}

// A single file brings no config, but some layouts can only mean one thing.
Declaration implied_declaration(const std::vector<StoredUnit>& units) {
  for (const StoredUnit& unit : units) {
    for (const auto& member : unit.members) {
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

// Empty if the tensor is what it seems: an integer or FP8 weight without scales.
std::optional<Tensor> join_unit(const StoredUnit& unit, Recognizer& recognizer) {
  for (const auto& member : unit.members)
    if (member->second.is_absent()) return member->second;
  const auto& [name, codes] = *unit.members.front();
  const bool declared = recognizer.method() != QuantMethod::Undeclared;
  if (unit.members.size() == 1 && name == unit.name && (!declared || codes.shape().size() < 2))
    return std::nullopt;

  const std::string_view module = module_of(unit.name);
  std::vector<QuantizedPart> parts;
  parts.reserve(unit.members.size());
  for (const auto& member : unit.members)
    parts.push_back({member->first.substr(module.size()), member->second});
  return recognizer.join(module, std::move(parts));
}

// Codes and companions can be claimed twice only by names that no quantizer writes.
void refuse_shared_members(const std::vector<StoredUnit>& units) {
  std::vector<const std::string*> names;
  for (const StoredUnit& unit : units)
    for (const auto& member : unit.members) names.push_back(&member->first);
  std::ranges::sort(names);
  if (const auto twice = std::ranges::adjacent_find(names); twice != names.end())
    fail("{} belongs to two quantized weights; the checkpoint is damaged", **twice);
}

// The tensors that extend the weight's module, or its own name, by a word for a scale.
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
  const std::vector<StoredUnit> units = find_stored_units(tensors);
  if (units.empty()) return;
  refuse_shared_members(units);
  Declaration declaration = read_declaration(checkpoint);
  if (declaration.method == QuantMethod::Undeclared) declaration = implied_declaration(units);
  Recognizer recognizer(std::move(declaration));
  for (const StoredUnit& unit : units) {
    std::optional<Tensor> weight = join_unit(unit, recognizer);
    if (!weight) continue;
    auto next = tensors.end();
    for (const auto& member : unit.members) next = tensors.erase(member);
    const size_t count = tensors.size();
    tensors.emplace_hint(next, unit.name, std::move(*weight));
    if (tensors.size() == count)
      fail("{} is stored both quantized and not; the checkpoint is damaged", unit.name);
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
  // Under another name it might divide.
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
