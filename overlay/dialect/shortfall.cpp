#include "overlay/dialect/shortfall.h"

#include "base/error.h"

namespace graftfs {
namespace {

// Only the integer schemes start with larger groups, and they all go down to this.
constexpr uint64_t kSmallestGroupSize = 32;

}  // namespace

void Shortfall::add(const Tensors::value_type& weight, uint64_t columns, std::string reason) {
  const uint64_t values = element_count(weight.second.shape());
  values_ += values;
  if (columns != 0) values_by_columns_[columns] += values;
  if (values <= largest_) return;
  largest_ = values;
  example_ = &weight;
  reason_ = std::move(reason);
}

std::string Shortfall::way_out(uint64_t taken, const Scheme::Facts& scheme) const {
  if (values_by_columns_.empty()) return "";
  for (uint64_t size = scheme.group_size / 2; size >= kSmallestGroupSize; size /= 2) {
    uint64_t gained = 0;
    for (const auto& [columns, values] : values_by_columns_)
      if (columns % size == 0) gained += values;
    if (taken + gained > values_ - gained)
      return fmt::format("; `group_size: {}` would take them", size);
  }
  return scheme.family == SchemeFamily::Mlx ? "; no group size would take them"
                                            : "; no group size would take them, but fp8 would";
}

void Shortfall::report(uint64_t taken, const Scheme::Facts& scheme, Checkpoint& model) const {
  if (values_ <= taken) return;
  const double share = static_cast<double>(values_) / static_cast<double>(values_ + taken);
  model.doubts.push_back(
      {example_->second,
       {fmt::format("{} left most weights alone ({:.0f}%, such as {}: {}){}", scheme.name,
                    100 * share, example_->first, reason_, way_out(taken, scheme)),
        true}});
}

}  // namespace graftfs
