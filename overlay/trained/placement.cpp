#include "overlay/trained/placement.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "overlay/format/training.h"
#include "overlay/model/layout/inventory.h"
#include "overlay/model/merge/unmergeable.h"
#include "overlay/model/names.h"
#include "overlay/trained/saved_ties.h"
#include "overlay/trained/stored_form.h"
#include "overlay/trained/trainer_names.h"

namespace graftfs {
namespace {

bool has_word_in_names(const Tensors& tensors, std::string_view word) {
  const std::string part = fmt::format(".{}.", word);
  return std::ranges::any_of(tensors, [&](const auto& entry) {
    return contains(entry.first, part) || entry.first.starts_with(part.substr(1));
  });
}

// A wrapper may stand at any depth. A word that the model's own names have is none.
Tensors without_wrappers(const Tensors& saved, const Tensors& wanted, const ModelLayout& layout) {
  Names wrappers = layout.family().wrappers;
  std::erase_if(wrappers, [&](const std::string& word) { return has_word_in_names(wanted, word); });
  const bool may_be_peft = !has_word_in_names(wanted, kPeftModel);
  Tensors bare;
  std::map<std::string, std::string_view> origins;
  for (const auto& [name, tensor] : saved) {
    std::vector<std::string_view> words;
    for (const std::string_view word : split_at(name, ".")) {
      if (may_be_peft && word == "model" && !words.empty() && words.back() == kPeftModel)
        words.pop_back();
      else if (std::ranges::count(wrappers, word) == 0)
        words.push_back(word);
    }
    const auto [origin, is_new] = origins.emplace(fmt::to_string(fmt::join(words, ".")), name);
    if (!is_new && !is_same_expression(bare.at(origin->first), tensor))
      fail("'{:.200}' and '{:.200}' are one name without their wrappers", origin->second, name);
    bare.emplace(origin->first, tensor);
  }
  return bare;
}

// Moves the tensors whose names start with `prefix` into the result, without it.
Tensors take_under(Tensors& tensors, const std::string& prefix) {
  Tensors inside;
  for (auto each = tensors.lower_bound(prefix);
       each != tensors.end() && each->first.starts_with(prefix); each = tensors.erase(each))
    inside.emplace_hint(inside.end(), each->first.substr(prefix.size()), each->second);
  return inside;
}

// Such as a step, or how many models an EMA has seen.
bool is_counter(const std::string& name, const Tensor& tensor) {
  return !tensor.is_absent() && element_count(tensor.shape()) == 1 &&
         (holds_whole_numbers(tensor.dtype()) || is_one_of(name, {"step", "epoch", "loss", "lr"}));
}

// Leaves out what is no weight, and the further names of a block that several layers share.
void drop_needless(Placement& placement, const ModelLayout& layout) {
  if (placement.unplaced.empty()) return;
  const std::vector<Pattern> ignored = find_inventory(layout, true).value_or(Inventory()).ignored;
  constexpr size_t kMostSharedBlocks = 8;
  std::map<std::string, std::vector<Tensor>> shared;
  for (const auto& [name, tensor] : placement.stored)
    if (layout.family().has(Mark::Shared))
      if (auto& alike = shared[without_numbers(name)]; alike.size() < kMostSharedBlocks)
        alike.push_back(tensor);
  std::erase_if(placement.unplaced, [&](const auto& entry) {
    const std::string& name = entry.first;
    const auto matches = [&](const Pattern& pattern) { return pattern.matches(name); };
    const auto is_twin = [&](const Tensor& other) { return seem_equal(other, entry.second); };
    return layout.is(name, Mark::Buffer) || leaf_of(name) == "_extra_state" ||
           is_counter(name, entry.second) ||
           (!is_one_of(leaf_of(name), {"weight", "bias"}) && !layout.is_mtp(name) &&
            std::ranges::any_of(ignored, matches)) ||
           std::ranges::any_of(shared[without_numbers(name)], is_twin);
  });
}

}  // namespace

Placement find_placement(const Checkpoint& saved, const Tensors& wanted, const Ties& ties,
                         const ModelLayout& layout) {
  Tensors tensors = without_wrappers(saved.tensors, wanted, layout);
  translate_trainer_names(tensors, saved, wanted, layout);

  // From here on, the names are transformers' own, perhaps after a prefix.
  Placement placement;
  // A few models have adapters among their own weights.
  if (!has_word_in_names(wanted, "base_layer"))
    placement.lora = take_held_lora(tensors, wanted, layout);
  HeldLora& lora = placement.lora;
  const StoredForm form(wanted, ties.unstored(wanted), layout,
                        may_lack_last_rank(saved) ? kLastRankHint : "");
  const SavedPrefix prefix = form.find_prefix(lora.is_alone ? lora.weights : names_in(tensors));
  Tensors factors = take_under(lora.tensors, prefix.text);
  lora.tensors.merge(factors);
  if (!factors.empty()) fail("it has two adapters for '{:.200}'", factors.begin()->first);

  placement.unplaced = take_under(tensors, prefix.text);
  placement.stored = form.take_stored(placement.unplaced);
  for (const auto& [name, tensor] : tensors) add_tensor(placement.unplaced, name, tensor);
  drop_needless(placement, layout);
  if (const SavedPrefix rival = form.find_prefix(names_in(placement.unplaced));
      rival.found > 0 && rival.found >= prefix.found)
    placement.ambiguity.emplace(fmt::format(
        "both '{0:.200}*' and '{1:.200}*' hold the model; `strip` one in a view of its own, and "
        "give that view the base, as in `from: {{path: \"view:NAME\", base: BASE}}`",
        prefix.text, rival.text));
  return placement;
}

bool may_lack_last_rank(const Checkpoint& saved) {
  if (!saved.stored || !saved.stored->save_prefix) return false;
  const std::string& prefix = *saved.stored->save_prefix;
  return std::ranges::any_of(saved.stored->folder->names(), [&](std::string_view name) {
    return name.starts_with(prefix) && dcp_safetensors_format().marks(name.substr(prefix.size()));
  });
}

}  // namespace graftfs
