#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace re2 {
class RE2;
}

namespace graftfs {

// What a pattern kept of a name.
struct Captures {
  std::vector<std::string> stars;            // Each `*`, in order.
  std::vector<std::string> groups;           // Each group of a `re:` pattern, in order.
  std::map<std::string, std::string> named;  // Each `{x}`, and each named group.

  bool operator==(const Captures&) const = default;
  auto operator<=>(const Captures&) const = default;
};

// Matches whole names: `*` is any text, `{x}` is dot-free text, and `re:` starts an expression.
// `[0-3,7]` is itself, or any of those numbers.
class Pattern {
 public:
  explicit Pattern(std::string text);

  const std::string& text() const { return text_; }
  bool matches(std::string_view name) const;
  std::optional<Captures> match(std::string_view name) const;

  // Stops reading brackets as numbers if the pattern matches one of the names as it is written.
  void prefer_literal(const auto& named, const auto& name_of) {
    if (!ranged_) return;
    for (const auto& entry : named)
      if (match_by(expression_.get(), name_of(entry))) return ranged_.reset();
  }

  // This overload takes the names from the keys of a map.
  void prefer_literal(const auto& named) {
    prefer_literal(
        named, [](const auto& entry) -> auto& { return entry.first; });
  }

 private:
  std::optional<Captures> match_by(const re2::RE2* expression, std::string_view name) const;

  std::string text_;
  std::shared_ptr<const re2::RE2> expression_, ranged_;
  // For each group of a plain pattern, its name, or "" for a star.
  std::vector<std::string> slots_;
};

// Makes a name from captures: `*`, `{x}`, `{x-1:02}` and `\1`.
class Template {
 public:
  explicit Template(std::string text);

  const std::string& text() const { return text_; }

  // Throws if it uses something that was not captured, or does arithmetic on other than digits.
  std::string expand(const Captures& captures) const;

 private:
  struct Token {
    enum class Kind : uint8_t { Literal, Star, Group, Named } kind;
    std::string text;  // The literal, or the name.
    size_t index = 0;  // Which star or group, from 0.
    std::vector<std::pair<char, int64_t>> arithmetic;
    size_t width = 0;
  };

  static Token parse_field(std::string_view field);
  std::string expand_named(const Token& token, const Captures& captures) const;

  std::string text_;
  std::vector<Token> tokens_;
};

}  // namespace graftfs
