#include "overlay/model/checks/routers.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "overlay/model/layout/roles.h"

namespace graftfs {
namespace {

// By the module that holds both the experts and their router.
std::map<std::string_view, uint64_t> expert_counts(const Tensors& tensors,
                                                   const Architecture& architecture) {
  std::map<std::string_view, uint64_t> counts;
  for (const auto& [name, tensor] : tensors) {
    uint64_t count = 0;
    if (const auto expert = cut_at_expert(name))
      count = expert->number + 1;
    else if (!tensor.is_absent() && is_stacked_experts(architecture, name, tensor))
      count = tensor.shape().front();
    const size_t end = std::min(name.find(".experts."), name.find(".switch_mlp."));
    if (count == 0 || end == std::string::npos) continue;
    uint64_t& known = counts[std::string_view(name).substr(0, end)];
    known = std::max(known, count);
  }
  return counts;
}

}  // namespace

std::optional<std::string> router_mismatch(const Tensors& tensors,
                                           const Architecture& architecture) {
  // In a family that the table lacks, a router may have further outputs.
  if (architecture.guess("")) return std::nullopt;
  for (const auto& [block, count] : expert_counts(tensors, architecture)) {
    for (const char* module : {"gate", "gate.wg", "router", "router.gate", "router.proj"}) {
      const auto router = tensors.find(fmt::format("{}.{}.weight", block, module));
      if (router == tensors.end() || router->second.is_absent()) continue;
      const auto& [name, weight] = *router;
      if (weight.shape().size() != 2 || weight.shape().front() == count ||
          architecture.is(name, Mark::ByExpertAndMore) ||
          architecture.is(name, Mark::ByExpertColumns))
        continue;
      return fmt::format(
          "{} routes to {}, but {} has {}; the experts step prunes both, and the config", name,
          count_of(weight.shape().front(), "expert"), block, count);
    }
  }
  return std::nullopt;
}

}  // namespace graftfs
