#include "overlay/model/quant/loose_scales.h"

#include "base/error.h"
#include "overlay/model/names.h"
#include "overlay/model/quant/changes.h"
#include "overlay/model/quant/recognize.h"

namespace graftfs {
namespace {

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
