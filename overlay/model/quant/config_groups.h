#pragma once

#include "overlay/model/quant/changes.h"
#include "overlay/model/quant/settings.h"

namespace graftfs {

// Whether a loader would give this quantized weight the settings that it needs.
bool is_served(const Architecture& architecture, const SettingsIndex& index, std::string_view name,
               const QuantFormat& format);

// Makes the groups of a compressed-tensors declaration target the right weights.
void update_config_groups(Declaration& declaration, const QuantChanges& changes);

}  // namespace graftfs
