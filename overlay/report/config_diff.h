#pragma once

#include <optional>
#include <string>
#include <vector>

#include "overlay/model/checkpoint.h"

namespace graftfs {

struct ConfigChange {
  std::string file, key;  // The key is a dotted path.
  std::optional<Json> before, after;
};

// For config.json, adapter_config.json and GGUF. The order of keys makes no difference.
std::vector<ConfigChange> config_changes(const Checkpoint& before, const Checkpoint& after);

}  // namespace graftfs
