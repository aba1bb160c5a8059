#include "overlay/report/terminal.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <clocale>
#include <cstdlib>
#include <cwchar>

#include "base/text.h"

namespace graftfs {
namespace {

struct Glyph {
  size_t bytes, columns;
};

// Names are UTF-8 whatever the user's locale is.
Glyph first_glyph(std::string_view text) {
  if (static_cast<unsigned char>(text.front()) < 0x80) return {1, 1};
  static const locale_t utf8 = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t previous = ::uselocale(utf8);
  wchar_t wide = 0;
  std::mbstate_t state{};
  const size_t bytes = std::mbrtowc(&wide, text.data(), text.size(), &state);
  const int columns = ::wcwidth(wide);
  ::uselocale(previous);
  if (bytes > text.size()) return {1, 1};
  return {bytes, columns < 0 ? 1 : static_cast<size_t>(columns)};
}

// Returns how many bytes at the start of `text` fit in `width` columns.
size_t bytes_within(std::string_view text, size_t width) {
  size_t bytes = 0;
  while (bytes < text.size()) {
    const Glyph glyph = first_glyph(text.substr(bytes));
    if (glyph.columns > width) break;
    width -= glyph.columns;
    bytes += glyph.bytes;
  }
  return bytes;
}

std::string_view terminal_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

Terminal Terminal::of_stdout() {
  winsize size{};
  if (::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0) return {};
  return {.colour = terminal_variable("NO_COLOR").empty() && terminal_variable("TERM") != "dumb",
          .width = size.ws_col != 0 ? size_t{size.ws_col} : 80};
}

std::string Terminal::paint(Colour paint_colour, std::string_view text) const {
  if (!colour || paint_colour == Colour::None || text.empty()) return printable(text);
  static constexpr std::array kCodes{0, 1, 2, 31, 32, 33};
  return fmt::format("\x1b[{}m{}\x1b[0m", kCodes.at(static_cast<size_t>(paint_colour)),
                     printable(text));
}

std::string Terminal::wrap(std::string_view lead, std::string_view text, Colour lead_colour) const {
  const size_t indent = display_width(printable(lead));
  const size_t room = width > indent ? width - indent : 1;
  const std::string safe = printable(text);
  std::string lines = paint(lead_colour, lead);
  std::string_view rest = safe;
  for (size_t fits = 0; (fits = bytes_within(rest, room)) < rest.size();) {
    size_t space = rest.rfind(' ', fits);
    if (space == std::string_view::npos) space = rest.find(' ');
    if (space == std::string_view::npos) break;
    lines.append(rest.substr(0, space)).append("\n").append(indent, ' ');
    rest.remove_prefix(space + 1);
  }
  return lines.append(rest).append("\n");
}

size_t display_width(std::string_view text) {
  size_t columns = 0;
  while (!text.empty()) {
    const Glyph glyph = first_glyph(text);
    columns += glyph.columns;
    text.remove_prefix(glyph.bytes);
  }
  return columns;
}

std::string elide(std::string_view text, size_t width) {
  constexpr std::string_view kDots = "...";
  if (display_width(text) <= width) return std::string(text);
  const size_t room = std::max(width, kDots.size()) - kDots.size();
  const std::string_view head = text.substr(0, bytes_within(text, (room + 1) / 2));
  const size_t tail_room = room - display_width(head);
  for (size_t columns = display_width(text); columns > tail_room;) {
    const Glyph glyph = first_glyph(text);
    columns -= glyph.columns;
    text.remove_prefix(glyph.bytes);
  }
  return fmt::format("{}{}{}", head, kDots, text);
}

}  // namespace graftfs
