#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>

namespace graftfs {

// Appends `text` as a JSON string, escaped as safetensors' own writer does. It is inline, since the
// codec links nothing of base/.
inline void append_json_string(std::string& out, std::string_view text) {
  const auto plain = [](char c) { return c >= ' ' && c < 0x7f && c != '"' && c != '\\'; };
  if (std::ranges::all_of(text, plain)) {
    out.append(1, '"').append(text).append(1, '"');
  } else {
    out += nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  }
}

}  // namespace graftfs
