#pragma once

// Splits the dotted names of tensors and modules.

#include <optional>
#include <string_view>

#include "base/text.h"

namespace graftfs {

// These return the last component of a module's path, and what comes before it.
std::string_view leaf_of(std::string_view module);
std::string_view parent_of(std::string_view module);

constexpr bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

// Replaces each numeric component with 0.
std::string without_numbers(std::string_view name);

// A name cut around a number, as "model.layers", 3 and ".mlp.up_proj.weight".
struct NumberedName {
  std::string_view prefix;
  uint64_t number;
  std::string_view rest;
};

// Cuts at the first number whose prefix is accepted.
std::optional<NumberedName> cut_at_number(std::string_view name, const auto& accept) {
  for (size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', dot + 1)) {
    if (dot + 1 == name.size() || !is_digit(name[dot + 1])) continue;
    const std::string_view digits = name.substr(dot + 1, name.find('.', dot + 1) - dot - 1);
    const auto number = parse_unsigned(digits);
    if (number && accept(name.substr(0, dot)))
      return NumberedName{name.substr(0, dot), *number, name.substr(dot + 1 + digits.size())};
  }
  return std::nullopt;
}

// Cuts at the name's first number, which is the layer's.
std::optional<NumberedName> cut_at_layer(std::string_view name);

}  // namespace graftfs
