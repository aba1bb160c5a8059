#include "overlay/report/table.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace graftfs {
namespace {

constexpr size_t kColumnGap = 2;
constexpr size_t kNarrowestColumn = 12;

size_t row_width(const std::vector<size_t>& widths) {
  size_t total = 0;
  for (const size_t width : widths) total += width > 0 ? width + kColumnGap : 0;
  return total - std::min(total, kColumnGap);
}

// Returns a name up to the dot after its last number, as "model.layers.[0-3].", or else "".
std::string_view name_stem(std::string_view name) {
  size_t stem = 0;
  for (size_t start = 0, dot = 0; (dot = name.find('.', start)) != std::string_view::npos;
       start = dot + 1) {
    if (dot > start && (name[dot - 1] == ']' || name.find_first_not_of("0123456789", start) == dot))
      stem = dot + 1;
  }
  return name.substr(0, stem);
}

}  // namespace

void Table::add(std::vector<std::string> cells, Colour colour) {
  cells.resize(columns_.size());
  for (std::string& cell : cells) cell = printable(cell);
  rows_.push_back({std::move(cells), colour});
}

std::vector<size_t> Table::natural_widths() const {
  std::vector<size_t> widths(columns_.size());
  for (size_t i = 0; i < widths.size(); ++i) {
    widths[i] = display_width(columns_[i].heading);
    for (const Row& row : rows_) widths[i] = std::max(widths[i], display_width(row.cells[i]));
  }
  return widths;
}

bool Table::fits(const Terminal& terminal) const {
  return row_width(natural_widths()) <= terminal.width;
}

std::vector<size_t> Table::widths_within(size_t room) const {
  std::vector<size_t> widths = natural_widths();
  const auto narrow_column = [&](size_t& width) {
    if (row_width(widths) > room && width > kNarrowestColumn)
      width -= std::min(row_width(widths) - room, width - kNarrowestColumn);
  };
  for (size_t i = 0; i < widths.size(); ++i)
    if (columns_[i].kind == Column::Kind::Elastic) narrow_column(widths[i]);
  narrow_column(widths.front());
  return widths;
}

Table Table::with_stems_lifted(size_t width) const {
  Table lifted = *this;
  for (auto first = lifted.rows_.begin(); first != lifted.rows_.end();) {
    const std::string stem(name_stem(first->cells.front()));
    const auto end = std::find_if(first, lifted.rows_.end(), [&](const Row& row) {
      return name_stem(row.cells.front()) != stem;
    });
    const auto too_long = std::count_if(
        first, end, [&](const Row& row) { return display_width(row.cells.front()) > width; });
    // The stem costs a line, so it must save at least one.
    if (!stem.empty() && too_long > 0) {
      first->stem = stem;
      for (auto row = first; row != end; ++row) row->cells.front().replace(0, stem.size(), "  ");
    }
    first = end;
  }
  return lifted;
}

std::string Table::line(const Row& row, const std::vector<size_t>& widths, const Terminal& terminal,
                        size_t indent) const {
  std::string text;
  if (!row.stem.empty()) text.append(indent, ' ') += terminal.paint(row.colour, row.stem) + '\n';
  size_t blanks = indent;  // Written only before text, so no line ends in spaces.
  for (size_t i = 0; i < columns_.size(); ++i) {
    const Column& column = columns_[i];
    if (widths[i] == 0) continue;
    const std::string cell =
        column.kind == Column::Kind::Elastic ? elide(row.cells[i], widths[i]) : row.cells[i];
    const size_t width = display_width(cell);
    const size_t padding = widths[i] - std::min(width, widths[i]);
    if (column.kind == Column::Kind::Number) blanks += padding;
    if (!cell.empty()) {
      const bool own_colour = row.colour == Colour::Bold || column.colour == Colour::None;
      text.append(std::exchange(blanks, 0), ' ');
      text += terminal.paint(own_colour ? row.colour : column.colour, cell);
    }
    if (width > widths[i] && i + 1 < columns_.size()) {
      text += '\n';
      blanks = indent + widths[i];
    }
    blanks += kColumnGap + (column.kind == Column::Kind::Number ? 0 : padding);
  }
  return text + '\n';
}

std::string Table::render_rows(const Terminal& terminal, size_t indent) const {
  const std::vector<size_t> widths = widths_within(std::max(terminal.width, indent) - indent);
  Row headings{{}, Colour::Bold};
  for (const Column& column : columns_) headings.cells.push_back(column.heading);
  std::string text;
  if (!std::ranges::all_of(headings.cells, &std::string::empty))
    text = line(headings, widths, terminal, indent);
  for (const Row& row : rows_) text += line(row, widths, terminal, indent);
  return text;
}

std::string Table::render(const Terminal& terminal, size_t indent) const {
  const size_t first_width = widths_within(std::max(terminal.width, indent) - indent).front();
  if (first_width == natural_widths().front()) return render_rows(terminal, indent);
  return with_stems_lifted(first_width).render_rows(terminal, indent);
}

}  // namespace graftfs
