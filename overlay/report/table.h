#pragma once

#include <string>
#include <vector>

#include "overlay/report/terminal.h"

namespace graftfs {

struct Column {
  enum class Kind : uint8_t {
    Text,
    Number,  // Aligned to the right.
    Elastic  // Text that loses its middle when the terminal is too narrow. At most one a table.
  };

  std::string heading;
  Kind kind = Kind::Text;
  Colour colour = Colour::None;
};

// Aligned columns. Cells may hold any bytes: they are made printable. If the rows are too wide
// for the terminal, first cells that start alike, as the tensors of a layer do, go under a line
// with that start, and any other long one gets a line to itself.
//
//   Table table({{"name"}, {"size", Column::Kind::Number}});
//   table.add({name, human_size(size)});
//   print(table.render(Terminal::of_stdout()));
class Table {
 public:
  // There is no line of headings if all are empty.
  explicit Table(std::vector<Column> columns) : columns_(std::move(columns)) {}

  // Takes one cell for each column. `colour` applies to the columns that have none of their own.
  void add(std::vector<std::string> cells, Colour colour = Colour::None);
  bool empty() const { return rows_.empty(); }

  // Whether every row takes one line, with nothing cut.
  bool fits(const Terminal& terminal) const;
  std::string render(const Terminal& terminal, size_t indent = 0) const;

 private:
  struct Row {
    std::vector<std::string> cells;
    Colour colour;
    std::string stem = {};  // A line that goes before it.
  };

  std::vector<size_t> natural_widths() const;
  std::vector<size_t> widths_within(size_t room) const;
  std::string line(const Row& row, const std::vector<size_t>& widths, const Terminal& terminal,
                   size_t indent) const;
  std::string render_rows(const Terminal& terminal, size_t indent) const;
  Table with_stems_lifted(size_t width) const;

  std::vector<Column> columns_;
  std::vector<Row> rows_;
};

}  // namespace graftfs
