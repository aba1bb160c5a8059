#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace graftfs {

// Escapes control characters and invalid UTF-8, so that the text is inert on a terminal.
std::string printable(std::string_view text);

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

using Words = std::initializer_list<std::string_view>;
bool contains_any(std::string_view text, Words words);
bool is_one_of(std::string_view text, Words words);

// For short lists that keep their order.
void append_new(auto& list, const auto& item) {
  if (std::ranges::count(list, item) == 0) list.emplace_back(item);
}

// There is always at least one part.
std::vector<std::string_view> split_at(std::string_view text, std::string_view separator);

// Null unless `text` is all digits, and fits.
std::optional<uint64_t> parse_unsigned(std::string_view text);

bool is_utf8(std::string_view text);
// A file's bytes without a byte-order mark, and with "\n" at each line's end. Throws unless it is
// UTF-8.
std::string as_text_file(std::string bytes);
std::string lower_case(std::string_view text);

// As "1.5 GB".
std::string human_size(uint64_t bytes);
// Reads "5GB" (decimal), "512MiB" and "200G" (binary), or plain bytes.
uint64_t parse_size(std::string_view text);

// As "1 tensor" or "1,200 tensors".
std::string count_of(uint64_t count, std::string_view noun);

// Orders runs of digits by value, so that layers.2 comes before layers.10.
bool natural_less(std::string_view left, std::string_view right);

// Counts the letters that must be added, removed or replaced. A `*` in `pattern` matches anything.
size_t edit_distance(std::string_view pattern, std::string_view text);

// Up to `count` of the candidates, nearest to `text` first.
std::vector<std::string_view> closest(std::string_view text,
                                      const std::vector<std::string_view>& candidates,
                                      size_t count);
// Like closest, with the keys of a map as the candidates.
std::vector<std::string_view> closest_keys(std::string_view text, const auto& map, size_t count) {
  std::vector<std::string_view> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.emplace_back(entry.first);
  return closest(text, keys, count);
}

// The first of these environment variables that is set and not empty.
std::string first_variable(std::initializer_list<const char*> names, std::string fallback = {});

// Lists the words as exec takes them, with a null pointer last.
std::vector<char*> pointers_to(std::vector<std::string>& words);

}  // namespace graftfs
