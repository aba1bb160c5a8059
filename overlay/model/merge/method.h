#pragma once

// Describes a merge method and its parameters, and lists the methods of each family.

#include <map>
#include <optional>

#include "overlay/model/merge/operands.h"

namespace graftfs {

struct MergeParameter {
  enum class Of : uint8_t { Merge, Model };
  enum class Type : uint8_t { Number, Flag };

  std::string_view name;
  Of scope;
  std::optional<double> fallback = std::nullopt;  // Without one, the parameter is required.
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

// Divides the weights by their sum. Throws if that is zero.
void normalize_weights(std::vector<double>& weights);

struct MergeMethod {
  // An ignored base counts as one of the models.
  enum class Base : uint8_t { Ignored, Optional, Required };
  static constexpr size_t kMostModels = 64;

  std::string_view name;
  Base base;
  size_t least_models, most_models;  // The base is not counted.
  std::vector<MergeParameter> parameters;
  // Returns the result in the inputs' dtype. It may be one of the inputs.
  std::function<DataPtr(const MergeInputs&)> merge;
};

std::vector<MergeMethod> linear_methods();
std::vector<MergeMethod> geometric_methods();
std::vector<MergeMethod> task_arithmetic_methods();

const std::vector<MergeMethod>& merge_methods();

}  // namespace graftfs
