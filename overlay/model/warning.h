#pragma once

#include <string>

namespace graftfs {

struct Warning {
  std::string text;
  // About a view that works, or that only some loaders misread. --strict lets it pass.
  bool is_advice = false;

  bool operator==(const Warning&) const = default;
};

}  // namespace graftfs
