// The methods whose result is a weighted sum, with factors that follow from the lengths of the
// models' offsets and the angles between them. One matrix of inner products serves them all.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <mutex>

#include "codec/angles.h"
#include "overlay/model/merge/method.h"

namespace graftfs {
namespace {

using Factors = std::vector<double>;

struct Gram {
  size_t size;
  std::vector<double> products;  // The upper triangle of a square.

  double at(size_t i, size_t j) const { return products[std::min(i, j) * size + std::max(i, j)]; }
  double length(size_t i) const { return std::sqrt(at(i, i)); }
  // The inner product of two weighted sums of the offsets.
  double product(const Factors& left, const Factors& right) const {
    double sum = 0;
    for (size_t i = 0; i < size; ++i)
      for (size_t j = 0; j < size; ++j) sum += left[i] * right[j] * at(i, j);
    return sum;
  }
  double length(const Factors& sum) const { return std::sqrt(std::max(0.0, product(sum, sum))); }
  bool is_finite() const {
    return std::ranges::all_of(products, [](double each) { return std::isfinite(float(each)); });
  }
};

Gram gram_of(const Operands& operands) {
  const size_t size = operands.models.size();
  Gram gram{size, std::vector<double>(size * size)};
  add_inner_products(operands, gram.products);
  return gram;
}

class InnerProducts final : public OperandReduction {
 public:
  explicit InnerProducts(const TensorOperands& given)
      : OperandReduction("inner products 1", given,
                         given.models.size() * given.models.size() * sizeof(float)) {}

  std::vector<float> conclude(const Totals& totals) const override {
    return {totals.begin(), totals.end()};
  }

 private:
  Summary summarize_range(const Data& /*input*/, ByteRange range) const override {
    const size_t size = tensors().models.size();
    Gram gram{size, std::vector<double>(size * size)};
    each_strip(range, [&](const Operands& operands, uint64_t /*first*/) {
      add_inner_products(operands, gram.products);
      return gram.is_finite();
    });
    return {gram.products.begin(), gram.products.end()};
  }
};

struct GeometricRule {
  std::string label, parameters;
  std::function<Factors(const Gram&)> factors;
};

std::vector<float> rounded(const Factors& factors) { return {factors.begin(), factors.end()}; }

DataPtr over_whole(const TensorOperands& tensors, ReductionPool& pool, const GeometricRule& rule) {
  const ReductionPtr products = pool.make<InnerProducts>(tensors);
  struct Found {
    std::once_flag once;
    std::vector<float> factors;
  };
  const auto kernel = [factors = rule.factors, products, found = std::make_shared<Found>()](
                          const Operands& operands, uint64_t /*first*/, Bytes out) {
    const std::vector<float> value = floats_of(*products);
    std::call_once(found->once, [&] {
      found->factors = rounded(factors({operands.models.size(), {value.begin(), value.end()}}));
    });
    return add_offsets(operands, found->factors, out);
  };
  return make_job(tensors, {rule.label, "whole 1 " + rule.parameters, kernel, {products}});
}

DataPtr over_each_row(const TensorOperands& tensors, const Shape& shape,
                      const GeometricRule& rule) {
  const uint64_t row = shape.empty() ? 1 : shape.back();
  const auto kernel = [factors = rule.factors, row](const Operands& rows, uint64_t /*first*/,
                                                    Bytes out) {
    const size_t bytes = row * dtype_width(rows.dtype);
    std::vector<ConstBytes> models(rows.models.size());
    for (size_t offset = 0; offset < out.size(); offset += bytes) {
      for (size_t i = 0; i < models.size(); ++i) models[i] = rows.models[i].subspan(offset, bytes);
      const Operands one{rows.dtype,
                         rows.base.empty() ? rows.base : rows.base.subspan(offset, bytes), models};
      const Gram gram = gram_of(one);
      if (!gram.is_finite() ||
          !add_offsets(one, rounded(factors(gram)), out.subspan(offset, bytes)))
        return false;
    }
    return true;
  };
  return make_job(tensors, {rule.label, "rows 1 " + rule.parameters, kernel, {}, row});
}

// Applies the rule to each vector along the first axis.
DataPtr over_each_column(const TensorOperands& tensors, const Shape& shape,
                         const GeometricRule& rule) {
  if (shape.size() < 2) return over_each_row(tensors, shape, rule);
  return along_axis(tensors, shape, 0, [&](const TensorOperands& turned, const Shape& sides) {
    return over_each_row(turned, sides, rule);
  });
}

// Returns the factors of SLERP, or of linear interpolation if |cosine| exceeds `most`.
Factors along_arc(double t, double cosine, double most) {
  if (std::abs(cosine) > most) return {1 - t, t};
  const double angle = arc_cosine(cosine);
  return {sine((1 - t) * angle) / sine(angle), sine(t * angle) / sine(angle)};
}

DataPtr merge_slerp(const MergeInputs& inputs) {
  const double t = inputs.shared.at("t");
  // The base is one end of the arc, and not its centre.
  const TensorOperands ends{
      inputs.tensors.dtype, nullptr, {inputs.tensors.base, inputs.tensors.models[0]}};
  if (t == 0 || t == 1) return ends.models[t == 1 ? 1 : 0];
  const auto factors = [t](const Gram& gram) {
    const auto length = [&](size_t i) { return gram.length(i) > 1e-8 ? gram.length(i) : 1; };
    return along_arc(t, gram.at(0, 1) / (length(0) * length(1)), 0.9995);
  };
  return over_whole(ends, inputs.reductions, {"slerp", fmt::format("{:a}", t), factors});
}

DataPtr merge_nuslerp(const MergeInputs& inputs) {
  const std::vector<double> weights = inputs.of_each_model("weight");
  const double total = weights[0] + weights[1],
               t = std::abs(total) < 1e-6 ? 0.5 : weights[1] / total;
  if (t == 0 || t == 1) return inputs.tensors.models[t == 1 ? 1 : 0];
  const auto factors = [t](const Gram& gram) {
    const auto length = [&](size_t i) { return std::max(gram.length(i), 1e-7); };
    // Nearer to 1 than this, the angle is only the rounding of the inner products.
    return along_arc(t, gram.at(0, 1) / (length(0) * length(1)), 1 - 2e-7);
  };
  const GeometricRule rule{"nuslerp", fmt::format("{:a}", t), factors};
  if (inputs.shared.at("nuslerp_flatten") != 0)
    return over_whole(inputs.tensors, inputs.reductions, rule);
  return inputs.shared.at("nuslerp_row_wise") != 0
             ? over_each_column(inputs.tensors, inputs.shape, rule)
             : over_each_row(inputs.tensors, inputs.shape, rule);
}

// The result has the weighted mean of the directions and the weighted mean of the lengths. The step
// in the tangent plane at that mean is always zero.
DataPtr merge_multislerp(const MergeInputs& inputs) {
  if (inputs.per_model.size() == 1) return inputs.tensors.models[0];
  std::vector<double> weights = inputs.of_each_model("weight");
  if (inputs.shared.at("normalize_weights") != 0) normalize_weights(weights);
  const double least = inputs.shared.at("eps");
  const auto factors = [weights, least](const Gram& gram) {
    Factors mean(gram.size);
    double length = 0;
    for (size_t i = 0; i < gram.size; ++i) {
      mean[i] = gram.length(i) > 0 ? weights[i] / (gram.length(i) + least) : 0;
      length += weights[i] * gram.length(i);
    }
    const double mean_length = gram.length(mean);
    if (mean_length <= least) return weights;
    for (double& factor : mean) factor *= length / mean_length;
    return mean;
  };
  return over_whole(
      inputs.tensors, inputs.reductions,
      {"multislerp", fmt::format("{:a} {:a}", least, fmt::join(weights, " ")), factors});
}

Factors model_stock_factors(const Gram& gram) {
  const auto count = static_cast<double>(gram.size);
  double cosines = 0;
  for (size_t i = 0; i < gram.size; ++i)
    for (size_t j = i + 1; j < gram.size; ++j)
      cosines +=
          std::clamp(gram.at(i, j) / std::max(gram.length(i) * gram.length(j), 1e-6), -1., 1.);
  const double mean = cosines / (count * (count - 1) / 2), divisor = 1 + (count - 1) * mean;
  Factors factors(gram.size, std::abs(divisor) < 1e-6 ? 0 : mean / divisor);
  return factors;
}

DataPtr merge_model_stock(const MergeInputs& inputs) {
  const GeometricRule rule{"model_stock", "", model_stock_factors};
  return inputs.shared.at("filter_wise") != 0 ? over_each_row(inputs.tensors, inputs.shape, rule)
                                              : over_whole(inputs.tensors, inputs.reductions, rule);
}

// Finds the mean direction on the sphere. Every iterate is a weighted sum of the models, so the
// iteration runs on their factors.
Factors karcher_factors(const Gram& gram, int steps, double tolerance) {
  const auto scale = [](Factors& sum, double factor) {
    for (double& each : sum) each *= factor;
  };
  std::vector<Factors> directions;
  Factors mean(gram.size);
  double length = 0;
  for (size_t i = 0; i < gram.size; ++i) {
    length += gram.length(i) / static_cast<double>(gram.size);
    if (gram.length(i) > std::max(tolerance, 0.0))
      mean[i] = directions.emplace_back(gram.size)[i] = 1 / gram.length(i);
  }
  if (directions.empty()) return mean;
  const auto count = static_cast<double>(directions.size());
  if (gram.length(mean) <= tolerance * count) mean = directions.front();
  scale(mean, 1 / gram.length(mean));
  for (int step = 0; step < steps; ++step) {
    Factors tangent(gram.size);
    for (const Factors& direction : directions) {
      const double along = gram.product(mean, direction), angle = arc_cosine(along);
      if (angle <= tolerance) continue;
      const double stretch = angle / sine(angle) / count;
      for (size_t i = 0; i < gram.size; ++i)
        tangent[i] += stretch * (direction[i] - along * mean[i]);
    }
    const double turn = gram.length(tangent);
    if (turn <= tolerance) break;
    scale(mean, cosine(turn));
    for (size_t i = 0; i < gram.size; ++i) mean[i] += sine(turn) / turn * tangent[i];
    scale(mean, 1 / gram.length(mean));
  }
  scale(mean, length);
  return mean;
}

DataPtr merge_karcher(const MergeInputs& inputs) {
  constexpr double kMostSteps = 100'000;
  if (inputs.per_model.size() == 1) return inputs.tensors.models[0];
  const auto steps = static_cast<int>(std::clamp(inputs.shared.at("max_iter"), 0.0, kMostSteps));
  const double tolerance = inputs.shared.at("tol");
  return over_whole(inputs.tensors, inputs.reductions,
                    {"karcher", fmt::format("{} {:a}", steps, tolerance),
                     [=](const Gram& gram) { return karcher_factors(gram, steps, tolerance); }});
}

}  // namespace

std::vector<MergeMethod> geometric_methods() {
  using enum MergeMethod::Base;
  using enum MergeParameter::Of;
  constexpr auto kFlag = MergeParameter::Type::Flag;
  constexpr size_t kMany = MergeMethod::kMostModels;
  return {
      {"slerp", Required, 1, 1, {{"t", Merge}}, merge_slerp},
      {"nuslerp",
       Optional,
       2,
       2,
       {{"weight", Model},
        {"nuslerp_flatten", Merge, 1, kFlag},
        {"nuslerp_row_wise", Merge, 0, kFlag}},
       merge_nuslerp},
      {"multislerp",
       Optional,
       1,
       kMany,
       {{"weight", Model}, {"normalize_weights", Merge, 1, kFlag}, {"eps", Merge, 1e-8}},
       merge_multislerp},
      {"model_stock", Required, 2, kMany, {{"filter_wise", Merge, 0, kFlag}}, merge_model_stock},
      {"karcher",
       Ignored,
       1,
       kMany,
       {{"max_iter", Merge, 10}, {"tol", Merge, 1e-5}},
       merge_karcher}};
}

}  // namespace graftfs
