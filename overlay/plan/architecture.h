#pragma once

// A view's `architecture`, which tells of a model that the table does not know.

#include "overlay/model/checkpoint.h"
#include "overlay/model/pattern.h"
#include "overlay/recipe/node.h"

namespace graftfs {

// Compiles it into facts that overrule the table's.
std::shared_ptr<const Family> compile_overrides(const Node& layout);

// Its patterns that no tensor has matched yet. A mistyped one would silence the warning about an
// unknown family, and describe nothing.
class IdlePatterns {
 public:
  explicit IdlePatterns(const std::optional<Node>& architecture);

  void meet(const Tensors& tensors);
  void report(Diagnostics& diagnostics) const;

 private:
  std::vector<std::pair<Pattern, Node>> idle_;
};

}  // namespace graftfs
