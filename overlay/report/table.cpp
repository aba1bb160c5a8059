#include "overlay/report/table.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "overlay/support/text.h"

namespace graftfs {
namespace {

constexpr size_t kColumnGap = 2;
constexpr size_t kNarrowestColumn = 12;

}  // namespace

void Table::add(std::vector<std::string> cells, Colour colour) {
  cells.resize(columns_.size());
  for (std::string& cell : cells) cell = printable(cell);
  rows_.push_back({std::move(cells), colour});
}

std::vector<size_t> Table::fit(const Row& headings, size_t room) const {
  std::vector<size_t> widths(columns_.size());
  const auto widen_for = [&](const Row& row) {
    for (size_t i = 0; i < widths.size(); ++i)
      widths[i] = std::max(widths[i], display_width(row.cells[i]));
  };
  widen_for(headings);
  std::ranges::for_each(rows_, widen_for);

  size_t total = std::accumulate(widths.begin(), widths.end(), kColumnGap * (widths.size() - 1));
  const auto narrow_column = [&](size_t& width) {
    if (total <= room || width <= kNarrowestColumn) return;
    const size_t cut = std::min(total - room, width - kNarrowestColumn);
    width -= cut;
    total -= cut;
  };
  for (size_t i = 0; i < widths.size(); ++i)
    if (columns_[i].kind == Column::Kind::Elastic) narrow_column(widths[i]);
  narrow_column(widths.front());
  return widths;
}

std::string Table::render(const Terminal& terminal, size_t indent) const {
  Row headings{{}, Colour::Bold};
  for (const Column& column : columns_) headings.cells.push_back(printable(column.heading));
  const std::vector<size_t> widths = fit(headings, std::max(terminal.width, indent) - indent);

  std::string text;
  const auto append_row = [&](const Row& row) {
    size_t blanks = indent;  // Written only before text, so no line ends in spaces.
    for (size_t i = 0; i < columns_.size(); ++i) {
      const Column& column = columns_[i];
      const std::string cell =
          column.kind == Column::Kind::Elastic ? elide(row.cells[i], widths[i]) : row.cells[i];
      const size_t width = display_width(cell);
      const size_t padding = widths[i] - std::min(width, widths[i]);
      if (column.kind == Column::Kind::Number) blanks += padding;
      if (!cell.empty()) {
        const bool own_colour = &row == &headings || (i == 0 && row.colour != Colour::None);
        text.append(std::exchange(blanks, 0), ' ');
        text += terminal.paint(own_colour ? row.colour : column.colour, cell);
      }
      if (width > widths[i] && i + 1 < columns_.size()) {
        text += '\n';
        blanks = indent + widths[i];
      }
      blanks += kColumnGap + (column.kind == Column::Kind::Number ? 0 : padding);
    }
    text += '\n';
  };
  if (!std::ranges::all_of(headings.cells, &std::string::empty)) append_row(headings);
  std::ranges::for_each(rows_, append_row);
  return text;
}

}  // namespace graftfs
