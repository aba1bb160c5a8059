#include "base/text.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <numeric>

#include "base/bytes.h"
#include "base/error.h"

namespace graftfs {
namespace {

bool is_ascii_digit(char c) { return c >= '0' && c <= '9'; }

struct CodePoint {
  uint32_t value;
  size_t length;  // 0 if the bytes are not UTF-8.
};

CodePoint first_code_point(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text.front());
  if (lead < 0x80) return {lead, 1};
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return {};
  uint32_t value = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return {};
    value = value << 6 | (next & 0x3f);
  }
  const uint32_t least = length == 2 ? 0x80 : length == 3 ? 0x800 : 0x10000;
  if (value < least || value > 0x10ffff || (value >= 0xd800 && value < 0xe000)) return {};
  return {value, length};
}

// C1 controls, line separators, and the marks that reverse the direction of text.
bool steers_terminal(uint32_t value) {
  return (value >= 0x80 && value < 0xa0) || (value >= 0x2028 && value <= 0x202e) ||
         (value >= 0x2066 && value <= 0x2069);
}

std::string_view take_number(std::string_view& text) {
  const auto length =
      static_cast<size_t>(std::ranges::find_if_not(text, is_ascii_digit) - text.begin());
  const std::string_view digits = text.substr(0, length);
  text.remove_prefix(length);
  return digits.substr(std::min(digits.find_first_not_of('0'), length));
}

}  // namespace

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const CodePoint point = first_code_point(text);
    if (point.length == 0 || point.value < 0x20 || point.value == 0x7f) {
      out += fmt::format("\\x{:02x}", static_cast<uint8_t>(text.front()));
    } else if (steers_terminal(point.value)) {
      out += fmt::format("\\u{:04x}", point.value);
    } else {
      out += text.substr(0, point.length);
    }
    text.remove_prefix(std::max<size_t>(point.length, 1));
  }
  return out;
}

bool contains_any(std::string_view text, Words words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return contains(text, word); });
}

bool is_one_of(std::string_view text, Words words) { return std::ranges::count(words, text) > 0; }

std::vector<std::string_view> split_at(std::string_view text, std::string_view separator) {
  std::vector<std::string_view> parts;
  for (size_t end = 0; (end = text.find(separator)) != text.npos;
       text.remove_prefix(end + separator.size()))
    parts.push_back(text.substr(0, end));
  parts.push_back(text);
  return parts;
}

std::optional<uint64_t> parse_unsigned(std::string_view text) {
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return value;
}

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const size_t length = first_code_point(text).length;
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string as_text_file(std::string bytes) {
  if (!is_utf8(bytes) || bytes.find('\0') != bytes.npos) fail("not UTF-8 text; save it as UTF-8");
  RE2::GlobalReplace(&bytes, "\r\n?", "\n");
  RE2::Replace(&bytes, R"(\A\x{FEFF})", "");
  return bytes;
}

std::string lower_case(std::string_view text) {
  std::string out(text);
  for (char& c : out)
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  return out;
}

std::string human_size(uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  constexpr std::string_view prefixes = "kMGTPE";
  double size = static_cast<double>(bytes) / 1000;
  size_t prefix = 0;
  for (; size >= 999.95; ++prefix) size /= 1000;
  return fmt::format("{:.1f} {}B", size, prefixes[prefix]);
}

uint64_t parse_size(std::string_view text) {
  static const RE2 form(R"(\s*(\d+(?:\.\d+)?)\s*(?:([kmgtp])(b|ib|i)?|b)?\s*)");
  double size = 0;
  std::string prefix, ending;
  if (!RE2::FullMatch(lower_case(text), form, &size, &prefix, &ending))
    fail("'{}' is not a size; write it as 5GB, 512MiB or 200G", text);
  if (!prefix.empty()) {
    const auto power = static_cast<double>(std::string_view("kmgtp").find(prefix) + 1);
    size *= std::pow(ending == "b" ? 1000 : 1024, power);
  }
  if (size > static_cast<double>(kMaxBytes)) fail("'{}' is over the limit of 1 PiB", text);
  return static_cast<uint64_t>(std::llround(size));
}

std::string count_of(uint64_t count, std::string_view noun) {
  std::string digits = std::to_string(count);
  for (size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, ",");
  return fmt::format("{} {}{}", digits, noun, count == 1 ? "" : "s");
}

bool natural_less(std::string_view left, std::string_view right) {
  std::string_view a = left, b = right;
  while (!a.empty() && !b.empty()) {
    if (is_ascii_digit(a.front()) && is_ascii_digit(b.front())) {
      const std::string_view x = take_number(a), y = take_number(b);
      if (x != y) return std::pair(x.size(), x) < std::pair(y.size(), y);
    } else if (a.front() != b.front()) {
      return a.substr(0, 1) < b.substr(0, 1);
    } else {
      a.remove_prefix(1);
      b.remove_prefix(1);
    }
  }
  return a.empty() && b.empty() ? left < right : a.empty();
}

size_t edit_distance(std::string_view pattern, std::string_view text) {
  std::vector<size_t> row(text.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char wanted : pattern) {
    size_t diagonal = row[0];
    if (wanted != '*') ++row[0];
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t above = row[i];
      row[i] =
          wanted == '*'
              ? std::min(above, row[i - 1])
              : std::min({above + 1, row[i - 1] + 1, diagonal + (wanted == text[i - 1] ? 0 : 1)});
      diagonal = above;
    }
  }
  return row.back();
}

std::vector<std::string_view> closest(std::string_view text,
                                      const std::vector<std::string_view>& candidates,
                                      size_t count) {
  // A sample keeps the error quick on the largest models, whose names repeat anyway.
  constexpr size_t kSample = 20'000, kLongest = 200;
  const size_t stride = candidates.size() / kSample + 1;
  std::vector<std::pair<size_t, std::string_view>> ranked;
  for (size_t i = 0; i < candidates.size(); i += stride) {
    ranked.emplace_back(edit_distance(text.substr(0, kLongest), candidates[i].substr(0, kLongest)),
                        candidates[i]);
  }
  std::ranges::sort(ranked);
  std::vector<std::string_view> nearest;
  for (size_t i = 0; i < std::min(count, ranked.size()); ++i) nearest.push_back(ranked[i].second);
  return nearest;
}

std::string first_variable(std::initializer_list<const char*> names, std::string fallback) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace graftfs
