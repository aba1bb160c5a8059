#include "overlay/plan/blame.h"

#include <algorithm>

#include "base/text.h"
#include "overlay/dialect/dialect.h"
#include "overlay/model/layout/checks.h"

namespace graftfs {
namespace {

std::vector<Diagnostic> inventory_faults(const Checkpoint& model) {
  Diagnostics found;
  check_whole_model(model, ModelLayout(model), model.dialect == &mlx_dialect(), found);
  return found.all;
}

// A recipe that changes the setting that a step could not follow has taken the matter in hand.
void allow_corrected(const Checkpoint& before, const Checkpoint& after, Diagnostics& reported) {
  const Json old = before.try_read_json(), now = after.try_read_json();
  const auto differs = [&](const std::string& key) {
    const Json *first = find_setting(old, key), *second = find_setting(now, key);
    return first == nullptr || second == nullptr ? first != second : *first != *second;
  };
  for (Diagnostic& each : reported.all)
    if (each.settings &&
        (each.settings->empty() ? old != now : std::ranges::any_of(*each.settings, differs)))
      each.is_allowed = true;
}

bool is_file_replaced(const std::string& name, const Checkpoint& before, const Checkpoint& after) {
  const auto old = before.files.find(name), now = after.files.find(name);
  return now != after.files.end() &&
         (old == before.files.end() || old->second.folder != now->second.folder ||
          old->second.content != now->second.content);
}

bool is_tensor_replaced(const std::string& name, const TensorSnapshot& before,
                        const Checkpoint& after) {
  const auto now = after.tensors.find(name);
  return now != after.tensors.end() && std::ranges::none_of(before, [&](const auto& old) {
           return old.first == name && old.second == now->second;
         });
}

}  // namespace

void Blame::after_step(std::string_view step, const std::string& place, Checkpoint before,
                       const TensorSnapshot& tensors_before, const Checkpoint& after,
                       Diagnostics& reported) {
  keeps_a_part_ = keeps_a_part_ || step == "keep";
  if (is_one_of(step, {"config", "files"})) allow_corrected(before, after, reported);
  const auto is_changed = [&](const std::string& name) {
    return is_file_replaced(name, before, after) || is_tensor_replaced(name, tensors_before, after);
  };
  std::erase_if(reported.all, [&](const Diagnostic& each) {
    return std::ranges::count(each.settled_by, step) > 0 &&
           (each.subjects.empty() || std::ranges::any_of(each.subjects, is_changed));
  });
  if (!is_one_of(step, {"layers", "experts"})) return;
  std::vector<Diagnostic> faults = inventory_faults(after);
  if (faults.empty()) return;
  before.tensors = Tensors(tensors_before.begin(), tensors_before.end());
  const std::vector<Diagnostic> earlier = inventory_faults(before);
  // A model that lacked its language model's weights says little of what the step did.
  if (std::ranges::any_of(earlier,
                          [](auto& each) { return each.code.fails_for && each.loaders.empty(); }))
    return;
  for (Diagnostic& each : faults)
    if (std::ranges::none_of(earlier, [&](const Diagnostic& old) {
          return old.code == each.code && old.loaders == each.loaders;
        }))
      caused_.push_back(std::move(each.at(place)));
}

void Blame::settle(Diagnostics& found) const {
  for (Diagnostic& each : found.all) {
    if (const auto cause = std::ranges::find(caused_, each.text, &Diagnostic::text);
        cause != caused_.end()) {
      each.text = "the config cannot follow this step: " + each.at("").message();
      each.at(cause->place).concerning({}).code = code::kBrokenResult;
    } else if (keeps_a_part_ && each.code == code::kMissingWeights) {
      each.code.severity = Severity::Note;
    }
  }
}

}  // namespace graftfs
