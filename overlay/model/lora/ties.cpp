#include "overlay/model/lora/ties.h"

#include <algorithm>

namespace graftfs {

std::string adapted_head(const LoraAdapter& adapter, const Architecture& architecture) {
  for (const auto& [path, module] : adapter.modules)
    if (architecture.is_output_head(path + ".weight")) return path + ".weight";
  return {};
}

bool untie_for_adapter(Checkpoint& model, const Architecture& architecture, const Ties& ties,
                       const std::set<std::string>& merged, SavedTensors& saved, bool keeps_tie) {
  const auto is_changed = [&](const std::string& name) {
    return name.ends_with(".weight") && (merged.contains(name) || saved.contains(name));
  };
  if (std::ranges::none_of(ties.groups(), [&](const Ties::Group& group) {
        return group.size() > 1 && std::ranges::any_of(group, is_changed);
      }))
    return false;

  // Without the flag, a config of an unknown class may tie them all the same. With it off, an
  // encoder and a decoder may still share their embedding.
  const std::vector<std::string> unstored = ties.unstored(model.tensors);
  const Json* flag = find_setting(architecture.config(), "tie_word_embeddings");
  if (flag != nullptr && !ties.are_on() && (unstored.empty() || !architecture.is_described()))
    return false;
  if (architecture.config().empty() && std::ranges::none_of(unstored, is_changed)) return false;

  for (const Ties::Group& group : ties.groups()) {
    const auto shares = [&](const std::string& name) {
      return ties.are_on() || flag == nullptr || !architecture.is_output_head(name);
    };
    if (!ties.are_on() && unstored.empty()) break;
    for (const std::string& from : group) {
      // A module to save is a copy with storage of its own, unless the adapter keeps the tie.
      const auto found = saved.find(from);
      if (found == saved.end() || !shares(from) || (found->second.in_module_to_save && !keeps_tie))
        continue;
      for (const std::string& to : group)
        if (shares(to)) saved.emplace(to, found->second);
    }
  }
  untie(model, ties, architecture);
  return true;
}

}  // namespace graftfs
