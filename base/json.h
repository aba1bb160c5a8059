#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <span>
#include <string>

namespace graftfs {

// Keeps the order of keys. Finding or adding a key takes linear time.
using Json = nlohmann::ordered_json;

inline constexpr uint64_t kMaxJsonBytes = uint64_t{64} << 20;
inline constexpr size_t kMaxNesting = 100;

// Called with each complete value and the keys that lead to it; a list's key is empty. If it
// returns true, the value is left out of the document.
using JsonSieve = std::function<bool(std::span<const std::string> keys, const Json& value)>;

// Reads JSON as Python does, so with NaN, Infinity and integers of any size. Errors start with
// `where`.
Json parse_json(std::string_view text, std::string_view where, const JsonSieve& sieve = nullptr);

// Writes what parse_json reads, with an indent of two and a final newline.
std::string dump_json(const Json& value);

// Unlike ==, this ignores the order of keys, and takes NaN to equal itself.
bool same_json(const Json& left, const Json& right);

// Sets each of `values` from the item of `list` in its place.
template <typename... Values>
void from_list(const Json& list, Values&... values) {
  size_t next = 0;
  (list.at(next++).get_to(values), ...);
}

// The value at a dotted path such as "text_config.hidden_size", or null if there is none.
const Json* find_path(const Json& root, std::string_view path);
// These read a path leniently: what is absent, or of another type, is null or empty.
const Json& value_at(const Json& root, std::string_view path);
std::string text_at(const Json& root, std::string_view path);
// Like find_path, but creates the value and any objects on the way.
Json& make_path(Json& root, std::string_view path);
// Does nothing if there is no such key.
void drop_path(Json& root, std::string_view path);

}  // namespace graftfs
