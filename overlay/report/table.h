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
// for the terminal, a long first cell gets a line to itself.
//
//   Table table({{"name"}, {"size", Column::Kind::Number}});
//   table.add({name, human_size(size)});
//   print(table.render(Terminal::of_stdout()));
class Table {
 public:
  // There is no line of headings if all are empty.
  explicit Table(std::vector<Column> columns) : columns_(std::move(columns)) {}

  // One cell for each column. `colour` is that of the first.
  void add(std::vector<std::string> cells, Colour colour = Colour::None);
  bool empty() const { return rows_.empty(); }
  std::string render(const Terminal& terminal, size_t indent = 0) const;

 private:
  struct Row {
    std::vector<std::string> cells;
    Colour colour;
  };

  std::vector<size_t> fit(const Row& headings, size_t room) const;

  std::vector<Column> columns_;
  std::vector<Row> rows_;
};

}  // namespace graftfs
