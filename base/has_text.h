#pragma once

#include <string_view>

namespace graftfs {

inline bool has_text(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

}  // namespace graftfs
