#include "overlay/source/pin_file.h"

#include <re2/re2.h>

#include <algorithm>
#include <climits>
#include <filesystem>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"

namespace graftfs {
namespace {

void add_pin(Pins& pins, const std::string& name, const Pin& pin, const std::string& where) {
  if (name.size() >= PATH_MAX) fail("{}: a pinned file name is too long", where);
  const auto [known, added] = pins.emplace(std::filesystem::path(name).lexically_normal(), pin);
  if (!added && known->second.sha256 != pin.sha256) {
    fail("{}: '{}' is pinned twice, with different hashes", where, printable(known->first));
  }
}

// sha256sum starts a line with a backslash when it has escaped the name.
std::string unescape_summed_name(std::string_view name) {
  std::string plain;
  for (size_t i = 0; i < name.size(); ++i) {
    if (name[i] != '\\' || i + 1 == name.size()) {
      plain += name[i];
      continue;
    }
    const char escaped = name[++i];
    plain += escaped == 'n' ? '\n' : escaped == 'r' ? '\r' : escaped;
  }
  return plain;
}

Pins parse_sum_lines(std::string_view text, const std::string& where) {
  static const RE2 blank(R"(\s*(?:#.*)?)", RE2::Latin1);
  static const RE2 usual(R"(\s*(\\?)([[:xdigit:]]{64})[ \t]+\*?(.*\S)\s*)", RE2::Latin1);
  static const RE2 tagged(R"(\s*(\\?)SHA2?-?256 ?\((.+)\) ?= ([[:xdigit:]]{64})\s*)", RE2::Latin1);
  Pins pins;
  for (size_t number = 1; !text.empty(); ++number) {
    const std::string line(text.substr(0, text.find('\n')));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (RE2::FullMatch(line, blank)) continue;
    std::string escape, hex, name;
    const bool matched = RE2::FullMatch(line, usual, &escape, &hex, &name) ||
                         RE2::FullMatch(line, tagged, &escape, &name, &hex);
    const auto sha256 = matched ? parse_digest(hex) : std::nullopt;
    const std::string place = fmt::format("{}:{}", where, number);
    if (!sha256) fail("{}: expected 64 hex digits and a file name, as sha256sum writes", place);
    add_pin(pins, escape.empty() ? name : unescape_summed_name(name), {*sha256}, place);
  }
  return pins;
}

Pin parse_json_pin(const std::string& name, const Json& record, const std::string& where) {
  const Json* hex = record.is_object() ? find_path(record, "sha256") : &record;
  const auto sha256 =
      hex != nullptr && hex->is_string() ? parse_digest(hex->get<std::string>()) : std::nullopt;
  if (!sha256) {
    fail("{}: '{}' has no sha256 of 64 hex digits; if the pins lie deeper, name them as FILE#/key",
         where, printable(name));
  }
  const Json* size = record.is_object() ? find_path(record, "size") : nullptr;
  if (size == nullptr) return {*sha256};
  if (!size->is_number_integer() || *size < 0) {
    fail("{}: the size of '{}' must be a whole number of bytes", where, printable(name));
  }
  return {*sha256, size->get<uint64_t>()};
}

Pins parse_json_pins(const Json& root, const std::string& pointer, const std::string& where) {
  const Json* records = nullptr;
  try {
    records = &root.at(Json::json_pointer(pointer));
  } catch (const Json::exception&) {
    fail("{}: there is nothing at #{}", where, printable(pointer));
  }
  if (!records->is_object()) fail("{}: pins must be an object {{name: {{size, sha256}}}}", where);
  Pins pins;
  for (const auto& [name, record] : records->items()) {
    add_pin(pins, name, parse_json_pin(name, record, where), where);
  }
  return pins;
}

}  // namespace

Pins parse_pins(std::string_view text, const std::string& pointer, const std::string& where) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail("{}: the file is UTF-16; save it as UTF-8", where);
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  const size_t first = text.find_first_not_of(" \t\r\n");
  const bool is_json = first != text.npos && (text[first] == '{' || text[first] == '[');
  if (!is_json && !pointer.empty()) {
    fail("{}: the file is not JSON, so #{} points at nothing", where, printable(pointer));
  }
  Pins pins = is_json ? parse_json_pins(parse_json(text, where), pointer, where)
                      : parse_sum_lines(text, where);
  if (pins.empty()) fail("{}: the file holds no pins", where);
  return pins;
}

}  // namespace graftfs
