#include "overlay/model/lora/targets.h"

#include <algorithm>

#include "base/error.h"

namespace graftfs {
namespace {

constexpr std::string_view kInnerWrapper = ".base_layer";

// Removes the wrappers from the end of a path, and returns how many there were.
size_t unwrap(std::string& path) {
  size_t depth = 0;
  for (; path.ends_with(kInnerWrapper); ++depth) path.resize(path.size() - kInnerWrapper.size());
  return depth;
}

// PEFT wraps a module once for each targeted parameter, and saves no name for them. The last that
// the module declares is the outermost, and experts declare `down_proj` last.
std::vector<std::string> wrapped_parameters(const std::string& module, const LoraOptions& options,
                                            const SiteIndex& index) {
  std::vector<std::string> leaves;
  for (const std::string& target : options.target_parameters) {
    const std::string leaf(leaf_of(target)), name = fmt::format("{}.{}", module, leaf);
    if (("." + name).ends_with("." + target) && std::ranges::count(leaves, leaf) == 0 &&
        !index.find(name).empty())
      leaves.push_back(leaf);
  }
  std::ranges::sort(leaves, std::greater(), [](const std::string& leaf) {
    return std::pair(contains(leaf, "down"), leaf);
  });
  return leaves;
}

}  // namespace

std::vector<LoraTarget> find_targets(const LoraAdapter& adapter, const SiteIndex& index) {
  std::vector<LoraTarget> targets;
  for (const auto& [path, module] : adapter.modules) {
    if (!module.a) continue;
    LoraTarget target{&module, path + ".weight", module.path, false, {}};
    std::string holder = path;
    const size_t depth = unwrap(holder);
    if (const auto leaves = wrapped_parameters(holder, adapter.options, index);
        depth < leaves.size()) {
      unwrap(target.setting);
      target.setting += "." + leaves[depth];
      target.name = fmt::format("{}.{}", holder, leaves[depth]);
      target.is_parameter = true;
    }
    target.sites = index.find(target.name);
    targets.push_back(std::move(target));
  }
  return targets;
}

Tensor& adapter_target(Tensors& tensors, const std::string& name, const NamedTensor& user) {
  if (const auto found = tensors.find(name); found != tensors.end()) return found->second;
  const auto nearest = closest_keys(name, tensors, 1);
  fail(
      "the adapter's '{}' would be unused, since the model has no '{}'{}; map modules with "
      "`rename`",
      user.name, name, nearest.empty() ? "" : fmt::format(" (the closest is '{}')", nearest[0]));
}

}  // namespace graftfs
