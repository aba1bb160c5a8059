#pragma once

// The inventory says in expressions what follows from a config:
//
//   expression   SUM, or SUM if CONDITION, which is unknown unless the condition holds.
//   condition    [unless] TEST and TEST ..., where a test is [not] SUM [== SUM | < SUM | in SUM].
//   sum          Operands with + - * / % and brackets, and no spaces. Division rounds down.
//   operand      A key, KEY[i], i (the layer's number), a literal of JSON with ' for ", or one
//                that starts with ?, which is unknown. A key that starts with ^ is from the top.

#include <optional>
#include <string_view>

#include "base/json.h"

namespace graftfs {

// Evaluates expressions on one section of a config.
class Evaluator {
 public:
  // `facts` may give a key's other spellings under "~KEY", and its default under "=KEY".
  Evaluator(const Json& config, const Json& section, const Json& facts)
      : config_(config), section_(section), facts_(facts) {}

  // Both return null if the answer is unknown.
  std::optional<uint64_t> size(std::string_view expression) const;
  std::optional<bool> holds(std::string_view condition, uint64_t layer = 0) const;

 private:
  using Value = std::optional<Json>;

  std::optional<bool> test(std::string_view text, uint64_t layer) const;
  // These three take what they read from the start of `text`.
  Value sum(std::string_view& text, uint64_t layer) const;
  Value product(std::string_view& text, uint64_t layer) const;
  Value operand(std::string_view& text, uint64_t layer) const;
  Value setting(std::string_view key) const;

  const Json &config_, &section_, &facts_;
  mutable int depth_ = 0;  // Two keys may each be the other's default.
};

}  // namespace graftfs
