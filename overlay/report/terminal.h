#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace graftfs {

enum class Colour : uint8_t { None, Bold, Dim, Red, Green, Yellow };

// Where a report will be read. The default suits a file or a pipe: no colour, and nothing cut.
struct Terminal {
  bool colour = false;
  size_t width = SIZE_MAX;

  static Terminal of_stdout();

  // `text`, made printable, in that colour if there are colours.
  std::string paint(Colour paint_colour, std::string_view text) const;
  // Printable lines that break at spaces. The first starts with `lead`, and the rest line up
  // with what follows it.
  std::string wrap(std::string_view lead, std::string_view text,
                   Colour lead_colour = Colour::None) const;
};

// The columns that printable text takes.
size_t display_width(std::string_view text);
// Printable text cut to `width` columns, with "..." for its middle.
std::string elide(std::string_view text, size_t width);

}  // namespace graftfs
