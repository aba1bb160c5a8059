#pragma once

// What a model's config says of its routed experts.

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"

namespace graftfs {

std::optional<uint64_t> declared_expert_count(const Json& config);

// Sets the count for layers that each keep one of these lists. Throws if the routers would choose
// more experts than that. Returns a warning if routing by groups had to be switched off.
std::optional<std::string> prune_expert_settings(Json& config, uint64_t old_count,
                                                 const std::vector<std::vector<uint64_t>>& kept);

}  // namespace graftfs
