// The methods that thin out each model's task vector, and add the vectors to the base.

#include <fmt/core.h>

#include <algorithm>

#include "overlay/model/merge/sparsifier.h"
#include "overlay/model/merge/threshold.h"

namespace graftfs {
namespace {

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

// The factor that gives a thinned task vector its former sum of magnitudes.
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
