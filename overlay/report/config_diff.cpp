#include "overlay/report/config_diff.h"

#include <algorithm>
#include <map>

namespace graftfs {
namespace {

// The members of two objects by key, null where one lacks it.
auto paired_members(const Json& before, const Json& after) {
  std::map<std::string_view, std::pair<const Json*, const Json*>> members;
  for (const auto& [key, value] : before.get_ref<const Json::object_t&>())
    members[key].first = &value;
  for (const auto& [key, value] : after.get_ref<const Json::object_t&>())
    members[key].second = &value;
  return members;
}

bool is_same_setting(const Json& before, const Json& after) {
  if (before.is_array() && after.is_array())
    return std::ranges::equal(before, after, is_same_setting);
  if (before.is_object() && after.is_object())
    return std::ranges::all_of(paired_members(before, after), [](const auto& member) {
      const auto [one, other] = member.second;
      return one != nullptr && other != nullptr && is_same_setting(*one, *other);
    });
  // A NaN is equal only as text.
  return before == after || dump_json(before) == dump_json(after);
}

void collect_changes(const std::string& file, const std::string& path, const Json* before,
                     const Json* after, std::vector<ConfigChange>& changes) {
  const bool in_both = before != nullptr && after != nullptr;
  if (in_both && before->is_object() && after->is_object()) {
    for (const auto& [key, values] : paired_members(*before, *after))
      collect_changes(file, (path.empty() ? path : path + '.') + std::string(key), values.first,
                      values.second, changes);
  } else if (!in_both || !is_same_setting(*before, *after)) {
    ConfigChange& change = changes.emplace_back(ConfigChange{file, path});
    if (before != nullptr) change.before.emplace(*before);
    if (after != nullptr) change.after.emplace(*after);
  }
}

}  // namespace

std::vector<ConfigChange> config_changes(const Checkpoint& before, const Checkpoint& after) {
  std::vector<ConfigChange> changes;
  for (const char* file : {"config.json", "adapter_config.json"}) {
    const Json one = before.read_json(file), other = after.read_json(file);
    collect_changes(file, {}, &one, &other, changes);
  }
  if (before.gguf && after.gguf) {
    const Json one = before.gguf->summary(), other = after.gguf->summary();
    collect_changes("model.gguf", {}, &one, &other, changes);
  }
  return changes;
}

}  // namespace graftfs
