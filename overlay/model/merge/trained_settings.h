#pragma once

// Compares the settings that change a model's answers, however each config spells them.

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

struct SettingDifference {
  std::string key;  // As a config spells it.
  Json own, other;
};

std::vector<SettingDifference> differing_settings(const ModelLayout& own, const ModelLayout& other);

}  // namespace graftfs
