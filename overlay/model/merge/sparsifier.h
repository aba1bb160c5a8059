#pragma once

#include "overlay/model/merge/method.h"

namespace graftfs {

enum class Sparsity : uint8_t {
  None,
  Magnitude,  // Keeps the largest.
  Outliers,   // Drops the very largest too.
  Random,
  RandomByRank  // The larger in its row, the likelier an element is kept.
};

// Which elements of one model's task vector are kept.
class Sparsifier {
 public:
  Sparsifier(Sparsity sparsity, const MergeInputs& inputs, size_t model);

  bool keeps_all() const { return cuts_.empty() && !chance_; }
  // Every parameter that affects the choice, apart from those in its reductions.
  const std::string& definition() const { return definition_; }
  std::vector<ReductionPtr> reductions() const;
  // The elements that must be seen together.
  uint64_t unit() const { return row_; }

  // Works on one run of whole units of a model, a tile at a time.
  class Run {
   public:
    // `first` is the index of the run's first element.
    Run(const Sparsifier& sparsifier, const Operands& operands, size_t model, uint64_t first);
    // For the tile that `done` elements of the run precede.
    void apply(Tile& tile, size_t done);

   private:
    const Sparsifier& sparsifier_;
    uint64_t first_;
    std::vector<Tile> limits_;  // For random draws: one for each tile, or one for all.
  };

 private:
  std::vector<Tile> limits_by_rank(const Operands& operands, size_t model) const;

  std::string definition_;
  std::vector<std::pair<ReductionPtr, Drop>> cuts_;
  std::optional<double> chance_;
  double spread_ = 0;  // The chance runs from this much less to this much more along a row.
  uint64_t row_ = 1;
  RandomKey key_{};
};

}  // namespace graftfs
