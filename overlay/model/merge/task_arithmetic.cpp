// The methods that thin out each model's task vector, and add the vectors to the base.

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "overlay/model/merge/method.h"
#include "overlay/model/merge/threshold.h"

namespace graftfs {
namespace {

enum class Sparsity : uint8_t {
  None,
  Magnitude,  // Keeps the largest.
  Outliers,   // Drops the very largest too.
  Random,
  RandomByRank  // The larger an element is in its row, the likelier it is kept.
};

// Decides which elements of one model's task vector are kept.
class Sparsifier {
 public:
  Sparsifier(Sparsity sparsity, const MergeInputs& inputs, size_t model);

  bool keeps_all() const { return cuts_.empty() && !chance_; }
  // Describes every parameter that affects the choice, apart from the ones in its reductions.
  const std::string& definition() const { return definition_; }
  std::vector<ReductionPtr> reductions() const;
  // Returns how many elements make one unit of work.
  uint64_t unit() const { return row_; }

  // Works on one run of whole units of a model, a tile at a time.
  class Run {
   public:
    // `first` is the index of the run's first element.
    Run(const Sparsifier& sparsifier, const Operands& operands, size_t model, uint64_t first);
    // `done` is the number of the run's elements before this tile.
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

// Radix-sorts entries by their upper 32 bits, skipping bytes that never differ. The sort is stable.
void order_by_histograms(std::vector<uint64_t>& entries, std::vector<uint64_t>& scratch) {
  uint64_t differing = 0;
  for (const uint64_t entry : entries) differing |= entry ^ entries.front();
  for (int shift = 32; shift < 64; shift += 8) {
    if ((differing >> shift & 0xFF) == 0) continue;
    std::array<uint32_t, 256> places{};
    for (const uint64_t entry : entries) ++places[entry >> shift & 0xFF];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), 0U);
    for (const uint64_t entry : entries) scratch[places[entry >> shift & 0xFF]++] = entry;
    entries.swap(scratch);
  }
}

Sparsifier::Sparsifier(Sparsity sparsity, const MergeInputs& inputs, size_t model) {
  const MergeValues& values = inputs.per_model[model];
  const double density = std::max(values.at("density"), 0.0);
  if (sparsity == Sparsity::None || density >= 1) return;
  const TensorOperands vector{
      inputs.tensors.dtype, inputs.tensors.base, {inputs.tensors.models[model]}};
  const uint64_t count = vector.count();
  const auto share = [&](double part) {
    return static_cast<uint64_t>(std::clamp(part, 0.0, 1.0) * static_cast<double>(count));
  };
  const auto add_cut = [&](uint64_t first, Order order, Drop drop) {
    cuts_.emplace_back(cut_after(first, order, vector, inputs.reductions), drop);
    definition_ += fmt::format("cut {} ", static_cast<int>(drop));
  };

  if (density == 0 || (sparsity == Sparsity::Outliers && share(density) == 0)) {
    chance_ = 0;
  } else if (sparsity == Sparsity::Magnitude) {
    add_cut(std::max<uint64_t>(1, share(density)), Order::Largest, Drop::SmallerAndLast);
  } else if (sparsity == Sparsity::Outliers) {
    const uint64_t kept = share(density);
    const uint64_t smallest = count - std::min(count, kept + share(values.at("gamma")));
    if (smallest > 0) add_cut(smallest, Order::Smallest, Drop::SmallerAndFirst);
    if (smallest + kept < count) add_cut(smallest + kept, Order::Smallest, Drop::LargerAndLast);
  } else {
    chance_ = density;
    const uint64_t bits = leading_bits(Hasher().add(inputs.random_stream).add(model).finish());
    key_ = {static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32)};
  }
  if (sparsity == Sparsity::RandomByRank && density > 0) {
    spread_ = values.at("epsilon");
    if (density + spread_ >= 1 || density - spread_ <= 0)
      fail("density {:.4g} and epsilon {:.4g} give a chance outside 0 to 1; make epsilon smaller",
           density, spread_);
    row_ = inputs.shape.empty() ? 1 : inputs.shape.back();
  }
  if (chance_)
    definition_ =
        fmt::format("random {:a} {:a} {} {} {}", *chance_, spread_, row_, key_[0], key_[1]);
}

std::vector<ReductionPtr> Sparsifier::reductions() const {
  std::vector<ReductionPtr> all;
  all.reserve(cuts_.size());
  for (const auto& [cut, drop] : cuts_) all.push_back(cut);
  return all;
}

std::vector<Tile> Sparsifier::limits_by_rank(const Operands& operands, size_t model) const {
  std::vector<Tile> limits(ceil_div(operands.count(), kTileElements));
  // The job's own pass over these values reports any that is not finite.
  each_task_tile(operands, model,
                 [&](const Tile& tile, size_t done) { limits[done / kTileElements] = tile; });
  const auto at = [&](size_t i) -> float& { return limits[i / kTileElements][i % kTileElements]; };
  const double least = (*chance_ - spread_) * kRandomRange;
  const double step = 2 * spread_ * kRandomRange / static_cast<double>(row_ - 1);
  std::vector<uint64_t> entries(row_), scratch(row_);
  for (size_t start = 0; start < operands.count(); start += row_) {
    for (size_t i = 0; i < row_; ++i)
      entries[i] = uint64_t{std::bit_cast<uint32_t>(std::abs(at(start + i)))} << 32 | i;
    order_by_histograms(entries, scratch);
    for (uint32_t rank = 0; rank < row_; ++rank)
      at(start + static_cast<uint32_t>(entries[rank])) = static_cast<float>(least + rank * step);
  }
  return limits;
}

Sparsifier::Run::Run(const Sparsifier& sparsifier, const Operands& operands, size_t model,
                     uint64_t first)
    : sparsifier_(sparsifier), first_(first) {
  if (sparsifier.row_ > 1)
    limits_ = sparsifier.limits_by_rank(operands, model);
  else if (sparsifier.chance_)
    limits_.emplace_back().fill(static_cast<float>(*sparsifier.chance_ * kRandomRange));
}

void Sparsifier::Run::apply(Tile& tile, size_t done) {
  for (const auto& [cut, drop] : sparsifier_.cuts_)
    drop_beyond(tile, cut_in_tile(*cut, first_ + done), drop);
  if (!limits_.empty())
    drop_at_random(tile, sparsifier_.key_, first_ + done,
                   limits_[done / kTileElements % limits_.size()]);
}

struct TaskMethod {
  std::string_view name;
  Sparsity sparsity;
  bool elects_sign, normalizes, rescales;  // The last two are defaults.
};

constexpr TaskMethod kTaskMethods[] = {{"task_arithmetic", Sparsity::None, false, false, false},
                                       {"ties", Sparsity::Magnitude, true, true, false},
                                       {"dare_linear", Sparsity::Random, false, false, true},
                                       {"dare_ties", Sparsity::Random, true, false, true},
                                       {"breadcrumbs", Sparsity::Outliers, false, false, false},
                                       {"breadcrumbs_ties", Sparsity::Outliers, true, false, false},
                                       {"della_linear", Sparsity::RandomByRank, false, false, true},
                                       {"della", Sparsity::RandomByRank, true, true, true}};

// Computes the factor that restores the L1 norm of a sparsified task vector.
class Rescale final : public OperandReduction {
 public:
  Rescale(const Sparsifier& sparsifier, const TensorOperands& vector)
      : OperandReduction("rescale 1 " + sparsifier.definition(), vector, sizeof(float),
                         sparsifier.reductions(), sparsifier.unit()),
        sparsifier_(sparsifier) {}

  std::vector<float> conclude(const Totals& sums) const override {
    return {std::min(sums[0], sums[1]) < 1e-7 ? 1 : static_cast<float>(sums[0] / sums[1])};
  }

 private:
  Summary summarize_range(const Data& /*input*/, ByteRange range) const override {
    double before = 0, after = 0;
    each_strip(range, [&](const Operands& operands, uint64_t first) {
      Sparsifier::Run run(sparsifier_, operands, 0, first);
      return each_task_tile(operands, 0, [&](Tile& tile, size_t done) {
        before += sum_magnitudes(tile);
        run.apply(tile, done);
        after += sum_magnitudes(tile);
      });
    });
    return {static_cast<float>(before), static_cast<float>(after)};
  }

  Sparsifier sparsifier_;
};

struct TaskTerm {
  Sparsifier sparsifier;
  ReductionPtr rescale;  // May be null.
  float weight;
};

bool sum_task_vectors(const std::vector<TaskTerm>& terms, TaskSum rule, const Operands& operands,
                      uint64_t first, Bytes out) {
  std::vector<Tile> tiles(terms.size());
  std::vector<Sparsifier::Run> runs;
  std::vector<TaskVector> vectors;
  for (size_t i = 0; i < terms.size(); ++i) {
    const auto& [sparsifier, rescale, weight] = terms[i];
    runs.emplace_back(sparsifier, operands, i, first);
    vectors.push_back({&tiles[i], rescale ? floats_of(*rescale)[0] : 1, weight});
  }
  const size_t width = dtype_width(operands.dtype);
  for (size_t offset = 0; offset < out.size(); offset += kTileElements * width) {
    const size_t bytes = std::min(kTileElements * width, out.size() - offset);
    const ConstBytes base = operands.base.subspan(offset, bytes);
    for (size_t i = 0; i < terms.size(); ++i) {
      if (!load_task_vector(operands.dtype, base, operands.models[i].subspan(offset, bytes),
                            tiles[i]))
        return false;
      runs[i].apply(tiles[i], offset / width);
    }
    if (!add_task_vectors(operands.dtype, base, vectors, rule, out.subspan(offset, bytes)))
      return false;
  }
  return true;
}

DataPtr merge_task_vectors(const TaskMethod& method, const MergeInputs& inputs) {
  const TaskSum rule{method.elects_sign, inputs.shared.at("normalize") != 0,
                     static_cast<float>(inputs.shared.at("lambda"))};
  OperandJob job{std::string(method.name), fmt::format("1 {} {:a}", rule.normalizes, rule.lambda)};
  TensorOperands used{inputs.tensors.dtype, inputs.tensors.base, {}};
  std::vector<TaskTerm> terms;
  for (size_t model = 0; model < inputs.per_model.size(); ++model) {
    const auto weight = static_cast<float>(inputs.per_model[model].at("weight"));
    if (weight == 0) continue;
    const DataPtr& data = used.models.emplace_back(inputs.tensors.models[model]);
    TaskTerm term{Sparsifier(method.sparsity, inputs, model), nullptr, weight};
    std::ranges::move(term.sparsifier.reductions(), std::back_inserter(job.reductions));
    if (inputs.shared.at("rescale") != 0 && !term.sparsifier.keeps_all()) {
      term.rescale = job.reductions.emplace_back(inputs.reductions.make<Rescale>(
          term.sparsifier, TensorOperands{used.dtype, used.base, {data}}));
    }
    job.definition +=
        fmt::format(", {:a} {} {}", weight, term.rescale != nullptr, term.sparsifier.definition());
    job.unit = std::max(job.unit, term.sparsifier.unit());
    terms.push_back(std::move(term));
  }
  if (terms.empty() || rule.lambda == 0) return used.base;
  job.kernel = [terms = std::move(terms), rule](const Operands& operands, uint64_t first,
                                                Bytes out) {
    return sum_task_vectors(terms, rule, operands, first, out);
  };
  return make_job(used, std::move(job));
}

// mergekit ranks along the second axis, which in a stack of experts is not the last.
DataPtr merge_along_ranked_axis(const TaskMethod& method, const MergeInputs& inputs) {
  if (method.sparsity != Sparsity::RandomByRank || inputs.shape.size() <= 2)
    return merge_task_vectors(method, inputs);
  return along_axis(inputs.tensors, inputs.shape, 1,
                    [&](const TensorOperands& tensors, const Shape& shape) {
                      MergeInputs turned = inputs;
                      turned.tensors = tensors;
                      turned.shape = shape;
                      return merge_task_vectors(method, turned);
                    });
}

}  // namespace

std::vector<MergeMethod> task_arithmetic_methods() {
  using enum MergeParameter::Of;
  constexpr auto kFlag = MergeParameter::Type::Flag;
  std::vector<MergeMethod> methods;
  for (const TaskMethod& method : kTaskMethods) {
    std::vector<MergeParameter> parameters{{"weight", Model},
                                           {"density", Model, 1},
                                           {"normalize", Merge, method.normalizes, kFlag},
                                           {"rescale", Merge, method.rescales, kFlag},
                                           {"lambda", Merge, 1}};
    if (method.sparsity == Sparsity::Outliers) parameters.push_back({"gamma", Model, 0.01});
    if (method.sparsity == Sparsity::RandomByRank) parameters.push_back({"epsilon", Model, 0.15});
    methods.push_back({method.name, MergeMethod::Base::Required, 0, MergeMethod::kMostModels,
                       std::move(parameters), [&method](const MergeInputs& inputs) {
                         return merge_along_ranked_axis(method, inputs);
                       }});
  }
  return methods;
}

}  // namespace graftfs
