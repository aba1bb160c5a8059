#pragma once

// What a merge method is, and the methods of each family.

#include <map>
#include <optional>

#include "overlay/model/merge/operands.h"

namespace graftfs {

struct MergeParameter {
  enum class Of : uint8_t { Merge, Model };
  enum class Type : uint8_t { Number, Flag };

  std::string_view name;
  Of scope;
  std::optional<double> fallback = std::nullopt;  // It is required without one.
  Type type = Type::Number;
};

// The value of each parameter, by its name. A flag is 0 or 1.
using MergeValues = std::map<std::string_view, double>;

// One tensor of each model, all of one shape with at least one element.
struct MergeInputs {
  TensorOperands tensors;
  Shape shape;
  MergeValues shared;
  std::vector<MergeValues> per_model;
  Digest random_stream;  // Made from the seed and the tensor's name.
  ReductionPool& reductions;

  std::vector<double> of_each_model(std::string_view parameter) const;
};

// Divides them by their sum, and throws if that is zero.
void normalize_weights(std::vector<double>& weights);

struct MergeMethod {
  // A base that is ignored is one of the models.
  enum class Base : uint8_t { Ignored, Optional, Required };
  static constexpr size_t kMostModels = 64;

  std::string_view name;
  Base base;
  size_t least_models, most_models;  // Beside the base.
  std::vector<MergeParameter> parameters;
  // The result, in the inputs' dtype. It may be one of them.
  std::function<DataPtr(const MergeInputs&)> merge;
};

std::vector<MergeMethod> linear_methods();
std::vector<MergeMethod> geometric_methods();
std::vector<MergeMethod> task_arithmetic_methods();

const std::vector<MergeMethod>& merge_methods();

}  // namespace graftfs
