#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/digest.h"

namespace graftfs {

struct Pin {
  Digest sha256;
  std::optional<uint64_t> size;
};

// By the file's name.
using Pins = std::map<std::string, Pin>;

// Reads `sha256sum` output, or the JSON object at `pointer`. Errors start with `where`.
Pins parse_pins(std::string_view text, const std::string& pointer, const std::string& where);

}  // namespace graftfs
