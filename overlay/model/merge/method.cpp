#include "overlay/model/merge/method.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace graftfs {

std::vector<double> MergeInputs::of_each_model(std::string_view parameter) const {
  std::vector<double> values;
  values.reserve(per_model.size());
  for (const MergeValues& model : per_model) values.push_back(model.at(parameter));
  return values;
}

void normalize_weights(std::vector<double>& weights) {
  constexpr double kRoundingNoise = 1e-12;
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (std::abs(sum) < kRoundingNoise)
    fail("its weights add up to zero, so they cannot be normalized; change one for this tensor");
  for (double& weight : weights) weight /= sum;
}

const std::vector<MergeMethod>& merge_methods() {
  static const std::vector<MergeMethod> all = [] {
    std::vector<MergeMethod> methods;
    for (const auto family : {linear_methods, geometric_methods, task_arithmetic_methods})
      std::ranges::move(family(), std::back_inserter(methods));
    return methods;
  }();
  return all;
}

}  // namespace graftfs
