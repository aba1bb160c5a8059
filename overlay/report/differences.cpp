#include "overlay/report/differences.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "overlay/dialect/dialect.h"
#include "overlay/model/layout/end_tokens.h"
#include "overlay/model/quant/format.h"

namespace graftfs {
namespace {

// Pairs the members of two objects by key, with null where one object lacks the key.
auto paired_members(const Json& before, const Json& after) {
  std::map<std::string_view, std::pair<const Json*, const Json*>> members;
  for (const auto& [key, value] : before.get_ref<const Json::object_t&>())
    members[key].first = &value;
  for (const auto& [key, value] : after.get_ref<const Json::object_t&>())
    members[key].second = &value;
  return members;
}

void collect_changes(const std::string& file, const std::string& path, const Json* before,
                     const Json* after, std::vector<ConfigChange>& changes) {
  const bool in_both = before != nullptr && after != nullptr;
  if (in_both && before->is_object() && after->is_object()) {
    for (const auto& [key, values] : paired_members(*before, *after))
      collect_changes(file, (path.empty() ? path : path + '.') + std::string(key), values.first,
                      values.second, changes);
  } else if (!in_both || !same_json(*before, *after)) {
    ConfigChange& change = changes.emplace_back(ConfigChange{file, path});
    if (before != nullptr) change.before.emplace(*before);
    if (after != nullptr) change.after.emplace(*after);
  }
}

constexpr double kUndefinedFigure = std::numeric_limits<double>::quiet_NaN();

double defined_figure(double value) { return std::isfinite(value) ? value : kUndefinedFigure; }

}  // namespace

std::vector<ConfigChange> config_changes(const Checkpoint& before, const Checkpoint& after) {
  std::vector<ConfigChange> changes;
  for (const char* file : {"config.json", "adapter_config.json"}) {
    const Json one = before.read_json(file), other = after.read_json(file);
    collect_changes(file, {}, &one, &other, changes);
  }
  // It is compared as a file too, which covers one that cannot be read.
  if (const Json one = before.try_read_json(kGenerationConfigFile),
      other = after.try_read_json(kGenerationConfigFile);
      !one.empty() && !other.empty())
    collect_changes(std::string(kGenerationConfigFile), {}, &one, &other, changes);
  if (const Json one = before.dialect->header(before), other = after.dialect->header(after);
      !one.is_null() && !other.is_null())
    collect_changes(fmt::format("model.{}", before.dialect->container()), {}, &one, &other,
                    changes);
  return changes;
}

std::vector<ConfigChange> header_changes(const std::string& file, const Json& before,
                                         const Json& after) {
  std::vector<ConfigChange> changes;
  collect_changes(file, {}, &before, &after, changes);
  return changes;
}

std::vector<QuantizedPart> sorted_parts(const Tensor& quantized) {
  std::vector<QuantizedPart> parts = quantized.quantized()->parts;
  std::ranges::sort(parts, {}, &QuantizedPart::suffix);
  return parts;
}

std::string storage_form(const Tensor& tensor) {
  if (tensor.quantized() == nullptr)
    return std::string(dtype_name(tensor.dtype())) + shape_text(tensor.shape());
  std::string form = shape_text(tensor.shape());
  for (const QuantizedPart& part : sorted_parts(tensor))
    form += part.suffix + storage_form(part.tensor);
  return form;
}

void ValueSums::add(const ValueSums& other) {
  largest_error = std::max(largest_error, other.largest_error);
  error_squares += other.error_squares;
  before_squares += other.before_squares;
  after_squares += other.after_squares;
  products += other.products;
}

bool ValueSums::are_finite() const {
  return std::isfinite(error_squares + before_squares + after_squares);
}

// std::max passes over a NaN, but the sum does not.
double ValueSums::max_error() const {
  return std::isnan(error_squares) ? kUndefinedFigure : defined_figure(largest_error);
}

double ValueSums::relative_rms() const {
  return error_squares == 0 ? 0 : defined_figure(std::sqrt(error_squares / before_squares));
}

double ValueSums::cosine() const {
  const double norms = std::sqrt(before_squares) * std::sqrt(after_squares);
  return std::clamp(defined_figure(products / norms), -1.0, 1.0);
}

void Survival::add(const Survival& other) {
  tensors += other.tensors;
  wanted += other.wanted;
  made += other.made;
  missed += other.missed;
}

double Survival::noise() const {
  return std::sqrt(std::max(made / wanted - share() * share(), 0.0));
}

bool ViewDiff::same() const {
  return before != nullptr && after != nullptr && !in_common_terms && added.empty() &&
         removed.empty() && renamed.empty() && changed.empty() && config.empty() && files.empty();
}

// A change that has no figure, such as that of a shape, counts as the largest.
void ViewDiff::sort_by_change() {
  std::vector<std::pair<double, size_t>> order;
  for (size_t i = 0; i < changed.size(); ++i) {
    const double size = values[i] ? values[i]->relative_rms() : kUndefinedFigure;
    order.emplace_back(std::isnan(size) ? -HUGE_VAL : -size, i);
  }
  std::ranges::sort(order);
  const auto pairs = std::exchange(changed, {});
  const auto sums = std::exchange(values, {});
  for (const auto& [size, i] : order) {
    changed.push_back(pairs[i]);
    values.push_back(sums[i]);
  }
  is_sorted_by_change = true;
}

ValueTotal::ValueTotal(const ViewDiff& diff)
    : added(diff.added.size()), removed(diff.removed.size()) {
  // Such a weight has the shape of its codes.
  const auto is_packed = [](const Tensor& tensor) {
    return format_of(tensor) != nullptr && !format_of(tensor)->problem.empty();
  };
  for (size_t i = 0; i < diff.values.size(); ++i) {
    const auto& [name, before, after] = diff.changed[i];
    if (const std::optional<ValueSums>& own = diff.values[i]; !own) {
      const bool is_reshaped =
          before.shape() != after.shape() && !is_packed(before) && !is_packed(after);
      ++(is_reshaped ? reshaped : undecoded);
    } else if (own->are_finite()) {
      ++measured;
      sums.add(*own);
    } else {
      ++not_finite;
    }
  }
}

}  // namespace graftfs
