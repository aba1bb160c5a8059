#include "overlay/model/names.h"

namespace graftfs {

std::string_view leaf_of(std::string_view module) { return module.substr(module.rfind('.') + 1); }

std::string_view parent_of(std::string_view module) {
  const size_t dot = module.rfind('.');
  return module.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::string without_numbers(std::string_view name) {
  std::string kind(name);
  size_t length = 0, word = 0;  // The result's length so far, and where its last component starts.
  bool is_number = true;
  for (size_t place = 0; place <= name.size(); ++place) {
    const char letter = place < name.size() ? name[place] : '.';
    if (letter == '.' && is_number && length > word) {
      kind[word] = '0';
      length = word + 1;
    }
    is_number = letter == '.' || (is_number && is_digit(letter));
    if (place < name.size()) kind[length++] = letter;
    if (letter == '.') word = length;
  }
  kind.resize(length);
  return kind;
}

std::optional<NumberedName> cut_at_layer(std::string_view name) {
  return cut_at_number(name, [](std::string_view) { return true; });
}

}  // namespace graftfs
