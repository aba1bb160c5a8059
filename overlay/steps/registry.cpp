#include "base/text.h"
#include "overlay/steps/step.h"

// One line for each step. STEP(x) stands for the function x_step in x.cpp.
#define GRAFTFS_STEPS(STEP) \
  STEP(graft)               \
  STEP(strip)               \
  STEP(keep)                \
  STEP(rename)              \
  STEP(copy)                \
  STEP(layers)              \
  STEP(lora)                \
  STEP(blend)               \
  STEP(cast)                \
  STEP(quantize)            \
  STEP(dequantize)          \
  STEP(concat)              \
  STEP(split)               \
  STEP(stack)               \
  STEP(unstack)             \
  STEP(permute)             \
  STEP(resize)              \
  STEP(add)                 \
  STEP(scale)               \
  STEP(zero)                \
  STEP(config)              \
  STEP(files)               \
  STEP(expect)

namespace graftfs {

#define GRAFTFS_DECLARE_STEP(name) Step name##_step;
GRAFTFS_STEPS(GRAFTFS_DECLARE_STEP)

Step* find_step(const Node& name) {
#define GRAFTFS_LIST_STEP(name) {#name, name##_step},
  static const std::map<std::string_view, Step*> steps{GRAFTFS_STEPS(GRAFTFS_LIST_STEP)};
  if (const auto found = steps.find(name.text()); found != steps.end()) return found->second;
  std::vector<std::string_view> names;
  names.reserve(steps.size());
  for (const auto& step : steps) names.push_back(step.first);
  name.refuse("unknown step '{}'{}", name.text(), suggestion(name.text(), names));
}

}  // namespace graftfs
