// The input is three lines: a pattern, a template and a tensor name.

#include "overlay/model/pattern.h"

#include <algorithm>

#include "codec/safetensors.h"
#include "tests/fuzz/fuzz.h"

using namespace graftfs;

namespace {

std::string take_line(std::string_view& text) {
  std::string line(text.substr(0, text.find('\n')));
  text.remove_prefix(std::min(text.size(), line.size() + 1));
  return line;
}

}  // namespace

FUZZ_TARGET(pattern) {
  const Pattern pattern(take_line(input));
  const Template renamed(take_line(input));
  const std::optional<Captures> captures = pattern.match(input);
  require(pattern.matches(input) == captures.has_value());
  if (!captures) return;
  // A plain pattern, read as a template, puts the name together again.
  if (!pattern.text().starts_with("re:") && pattern.text().find('\\') == std::string::npos)
    require(Template(pattern.text()).expand(*captures) == input);
  require(renamed.expand(*captures).size() <= kMaxNameBytes);
}
