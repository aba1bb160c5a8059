#pragma once

#include "codec/scheme.h"
#include "overlay/steps/step.h"

namespace graftfs {

// The value of `quantize` that stands for each weight's own earlier form.
inline constexpr std::string_view kSameScheme = "same";

inline std::vector<std::string_view> quantize_choices() {
  std::vector<std::string_view> names = scheme_names();
  names.push_back(kSameScheme);
  return names;
}

// Gives each decoded weight its stored bytes again or, if it has changed, their form.
Checkpoint quantize_as_stored(Checkpoint model, const Node& arguments, StepContext& context);

}  // namespace graftfs
