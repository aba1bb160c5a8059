#include "overlay/model/layout/experts.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace graftfs {
namespace {

// Calls `visit(key, value)` for the language model's positive numbers under these keys.
void visit_numbers(auto& section, Words keys, const auto& visit) {
  for (const auto& item : section.items()) {
    auto& value = item.value();
    if (value.is_object() && item.key().ends_with("_config") &&
        !contains_any(item.key(), {"vision", "audio", "quantization"}))
      visit_numbers(value, keys, visit);
    else if (value.is_number_unsigned() && value > 0 && is_one_of(item.key(), keys))
      visit(item.key(), value);
  }
}

void visit_expert_counts(auto& config, const auto& visit) {
  visit_numbers(config, {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"},
                visit);
}

// Whether each group keeps as many experts as the others, and in its own place.
bool keeps_groups(const std::vector<uint64_t>& kept, uint64_t old_count, uint64_t groups) {
  if (kept.size() % groups != 0 || kept.size() < 2 * groups || old_count % groups != 0)
    return false;
  for (size_t place = 0; place < kept.size(); ++place)
    if (kept[place] / (old_count / groups) != place / (kept.size() / groups)) return false;
  return true;
}

}  // namespace

std::optional<uint64_t> declared_expert_count(const Json& config) {
  std::optional<uint64_t> count;
  visit_expert_counts(config, [&](const std::string&, const Json& value) {
    count = count.value_or(value.get<uint64_t>());
  });
  return count;
}

std::optional<std::string> prune_expert_settings(Json& config, uint64_t old_count,
                                                 const std::vector<std::vector<uint64_t>>& kept) {
  const uint64_t count = kept.front().size();
  visit_expert_counts(config, [&](const std::string&, Json& value) {
    if (value == old_count) value = count;
  });
  uint64_t chosen = 1, groups = 1, chosen_groups = 1;
  visit_numbers(
      config,
      {"num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_k", "moe_topk",
       "moe_top_k", "top_k_experts", "num_selected_experts"},
      [&](const std::string& key, const Json& value) {
        chosen = value.get<uint64_t>();
        if (chosen > count)
          fail("the config has {} = {}, so that many must stay; lower it first with `config`", key,
               chosen);
      });
  const auto visit_groups = [&](const auto& visit) {
    visit_numbers(config, {"n_group", "num_expert_group", "topk_group"}, visit);
  };
  visit_groups([&](const std::string& key, const Json& value) {
    (key == "topk_group" ? chosen_groups : groups) = value.get<uint64_t>();
  });
  if (groups == 1 ||
      (count / groups * chosen_groups >= chosen && std::ranges::all_of(kept, [&](const auto& list) {
         return keeps_groups(list, old_count, groups);
       })))
    return std::nullopt;
  visit_groups([](const std::string&, Json& value) { value = 1; });
  return fmt::format(
      "the experts that stay do not fill the router's {} groups evenly, so it now chooses among "
      "all "
      "of them",
      groups);
}

}  // namespace graftfs
