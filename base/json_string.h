#pragma once

// These are inline, since the codec links nothing of base/.

#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <string>

namespace graftfs {

// How many bytes at the start of `text` are printable ASCII that a JSON string holds as it is.
inline size_t plain_json_length(std::string_view text) {
  static_assert(std::endian::native == std::endian::little);
  constexpr uint64_t kEach = 0x0101'0101'0101'0101;
  size_t length = 0;
  for (uint64_t word = 0; length + sizeof word <= text.size(); length += sizeof word) {
    std::memcpy(&word, text.data() + length, sizeof word);
    // A plain byte sets no top bit and carries nothing, so the first other byte is found exactly.
    const uint64_t others = (word | (word + kEach) | (word - kEach * ' ') |
                             ((word ^ kEach * '"') - kEach) | ((word ^ kEach * '\\') - kEach)) &
                            kEach * 0x80;
    if (others != 0) return length + std::countr_zero(others) / 8;
  }
  const auto plain = [](char c) { return c >= ' ' && c < 0x7f && c != '"' && c != '\\'; };
  while (length < text.size() && plain(text[length])) ++length;
  return length;
}

// Appends `text` as a JSON string, escaped as safetensors' own writer does.
inline void append_json_string(std::string& out, std::string_view text) {
  if (plain_json_length(text) == text.size()) {
    out += '"';
    out += text;
    out += '"';
  } else {
    out += nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  }
}

// How many bytes append_json_string() adds.
inline size_t json_string_size(std::string_view text) {
  if (plain_json_length(text) == text.size()) return text.size() + 2;
  std::string escaped;
  append_json_string(escaped, text);
  return escaped.size();
}

}  // namespace graftfs
