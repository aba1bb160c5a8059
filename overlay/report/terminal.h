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

  // Makes `text` printable, and colours it if the terminal has colours.
  std::string paint(Colour paint_colour, std::string_view text) const;

  // Wraps printable text at spaces. The first line starts with `lead`, and the others are indented
  // by its width.
  std::string wrap(std::string_view lead, std::string_view text,
                   Colour lead_colour = Colour::None) const;
};

// Returns how many columns printable text takes.
size_t display_width(std::string_view text);

// Cuts printable text to `width` columns, with "..." for its middle.
std::string elide(std::string_view text, size_t width);

}  // namespace graftfs
