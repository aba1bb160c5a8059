#include "fs/batch/diff.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "fs/batch/compare.h"
#include "overlay/dialect/dialect.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// Most tensors of one shape differ within this many bytes, and are never read in full.
constexpr uint64_t kRenameSample = 4 * kKiB;

// Removed and added tensors that nothing has told apart yet.
struct Lookalikes {
  std::vector<NamedTensor> removed, added;
};

// Pairs removed tensors with added ones of the same bytes, from the cheapest test to the dearest.
class RenameFinder {
 public:
  RenameFinder(ViewDiff& diff, Engine& engine) : diff_(diff), engine_(engine) {
    groups_.push_back({std::exchange(diff.removed, {}), std::exchange(diff.added, {})});
  }

  void run() {
    split_by([](const NamedTensor& entry) { return storage_form(entry.tensor); });
    pair_same_expressions();
    for (const uint64_t limit : {kRenameSample, kMaxBytes}) split_by_content(limit);
    for (Lookalikes& group : groups_) {
      pair_up(group);
      give_up(group);
    }
  }

 private:
  // `key_of` sees each group's removed tensors and then its added ones, in order.
  template <typename KeyOf>
  static auto split(Lookalikes&& group, KeyOf&& key_of) {
    std::map<decltype(key_of(group.added.front())), Lookalikes> parts;
    for (const auto side : {&Lookalikes::removed, &Lookalikes::added})
      for (NamedTensor& entry : group.*side)
        (parts[key_of(entry)].*side).push_back(std::move(entry));
    return parts;
  }

  template <typename KeyOf>
  void split_by(KeyOf key_of) {
    for (Lookalikes& group : std::exchange(groups_, {}))
      for (auto& [key, part] : split(std::move(group), key_of)) keep_if_open(std::move(part));
  }

  void split_by_content(uint64_t limit) {
    std::vector<NamedTensor> all;
    for (const Lookalikes& group : groups_)
      for (const auto* side : {&group.removed, &group.added})
        all.insert(all.end(), side->begin(), side->end());
    const std::vector<Digest> digests = content_digests(all, limit, engine_);
    split_by([&, next = size_t{0}](const NamedTensor&) mutable { return digests[next++]; });
  }

  // What is left of a group stays together: other expressions may give the same bytes.
  void pair_same_expressions() {
    const auto key_of = [](const NamedTensor& entry) { return expression_digest(entry.tensor); };
    for (Lookalikes& group : std::exchange(groups_, {})) {
      Lookalikes rest;
      for (auto& [key, part] : split(std::move(group), key_of)) {
        pair_up(part);
        move_into(rest.removed, rest.added, part);
      }
      keep_if_open(std::move(rest));
    }
  }

  // Tensors with the same bytes are paired in natural order.
  void pair_up(Lookalikes& group) {
    const size_t count = std::min(group.removed.size(), group.added.size());
    if (count == 0) return;
    for (auto* side : {&group.removed, &group.added})
      std::ranges::stable_sort(*side, natural_less, &NamedTensor::name);
    for (size_t i = 0; i < count; ++i)
      diff_.renamed.push_back({group.removed[i].name, group.added[i].name});
    for (auto* side : {&group.removed, &group.added})
      side->erase(side->begin(), side->begin() + static_cast<ptrdiff_t>(count));
  }

  void keep_if_open(Lookalikes&& group) {
    if (group.removed.empty() || group.added.empty())
      give_up(group);
    else
      groups_.push_back(std::move(group));
  }

  void give_up(Lookalikes& group) { move_into(diff_.removed, diff_.added, group); }

  static void move_into(std::vector<NamedTensor>& removed, std::vector<NamedTensor>& added,
                        Lookalikes& group) {
    std::ranges::move(group.removed, std::back_inserter(removed));
    std::ranges::move(group.added, std::back_inserter(added));
  }

  ViewDiff& diff_;
  Engine& engine_;
  std::vector<Lookalikes> groups_;
};

std::vector<FileChange> file_changes(const Checkpoint& one, const Checkpoint& other,
                                     Engine& engine) {
  const auto counts = [](const std::string& name) {
    return name != kConfigFile && !stands_for_weights(name);
  };
  const auto as_bytes = [](const auto& file) {
    const DataPtr data = file.second.open(file.first);
    return Tensor(Dtype::U8, {data->size()}, data);
  };
  std::vector<FileChange> changes;
  std::vector<TensorPair> alike;
  for (const auto& file : one.files) {
    if (!counts(file.first)) continue;
    const auto found = other.files.find(file.first);
    if (found == other.files.end())
      changes.push_back({file.first, "removed"});
    else if (TensorPair pair{file.first, as_bytes(file), as_bytes(*found)};
             pair.before.shape() == pair.after.shape())
      alike.push_back(std::move(pair));
    else
      changes.push_back({file.first, "changed"});
  }
  for (const auto& [name, file] : other.files)
    if (counts(name) && !one.files.contains(name)) changes.push_back({name, "added"});
  const std::vector<bool> same = have_same_bytes(alike, engine);
  for (size_t i = 0; i < alike.size(); ++i)
    if (!same[i]) changes.push_back({std::string(alike[i].name), "changed"});
  std::ranges::stable_sort(changes, natural_less, &FileChange::name);
  return changes;
}

const Tensor* tensor_called(const View& view, const std::string& name) {
  const auto found = std::ranges::lower_bound(view.tensors, name, {}, &NamedTensor::name);
  return found != view.tensors.end() && (*found)->name == name ? &(*found)->tensor : nullptr;
}

// In GGUF a weight's scale is a tensor of its own, but its values are those with the scale.
Tensor with_own_scales(const View& view, const std::string& name) {
  const std::string module = std::string(module_of(name)) + ".";
  Tensors near{{name, *tensor_called(view, name)}};
  for (auto entry = std::ranges::lower_bound(view.tensors, module, {}, &NamedTensor::name);
       entry != view.tensors.end() && (*entry)->name.starts_with(module); ++entry)
    near.emplace((*entry)->name, (*entry)->tensor);
  const Dialect& dialect = *view.checkpoint.dialect;
  if (!dialect.scales_of(near, name).empty()) dialect.join_scales(near, name);
  return near.at(name);
}

// A tensor in which nothing survived is unchanged, and counts all the same.
std::map<std::string_view, Survival> measure_survivals(const View& view, Engine& engine) {
  std::vector<TensorPair> sides;  // Three for each weight.
  for (const auto& [name, weight] : view.checkpoint.decoded)
    if (const std::optional<Tensor>& wanted = weight->wanted)
      sides.insert(sides.end(), {{name, weight->decoded, *wanted},
                                 {name, weight->decoded, weight->stored},
                                 {name, *wanted, weight->stored}});
  const std::vector<std::optional<ValueSums>> sums = compare_values(sides, engine);
  std::map<std::string_view, Survival> survivals;
  for (size_t i = 0; i < sides.size(); i += 3)
    if (const auto& wanted = sums[i], &made = sums[i + 1], &missed = sums[i + 2];
        wanted && made && missed && wanted->error_squares > 0)
      survivals[sides[i].name] = {1, wanted->error_squares, made->error_squares,
                                  missed->error_squares};
  return survivals;
}

Checkpoint with_tensors(const View& view) {
  Checkpoint model = view.checkpoint;
  for (const SharedTensor& entry : view.tensors) model.tensors.emplace(entry->name, entry->tensor);
  return model;
}

View view_of(const Tensors& tensors, const View& original) {
  View view{.checkpoint = {.decoded = original.checkpoint.decoded}};
  for (const auto& [name, tensor] : tensors)
    view.tensors.push_back(std::make_shared<const NamedTensor>(NamedTensor{name, tensor}));
  return view;
}

// If only one side is GGUF, gives both the names of transformers, and compares their settings.
void find_common_terms(ViewDiff& diff) try {
  if (diff.before == nullptr || diff.after == nullptr) return;
  const bool is_first_bare = !diff.before->checkpoint.dialect->has_config();
  const View &bare = is_first_bare ? *diff.before : *diff.after,
             &full = is_first_bare ? *diff.after : *diff.before;
  const Dialect &of_bare = *bare.checkpoint.dialect, &of_full = *full.checkpoint.dialect;
  if (of_bare.has_config() == of_full.has_config()) return;
  Diagnostics unheard;
  const Checkpoint usual = of_full.to_transformers(with_tensors(full), unheard);
  Counterpart found = of_bare.counterpart(with_tensors(bare), usual);
  std::array views{view_of(found.tensors, bare), view_of(usual.tensors, full)};
  if (!is_first_bare) {
    std::swap(views[0], views[1]);
    std::swap(found.settings, found.other_settings);
  }
  diff.config = header_changes(fmt::format("model.{}", of_bare.container()), found.settings,
                               found.other_settings);
  diff.in_common_terms = std::make_shared<const std::array<View, 2>>(std::move(views));
} catch (const Error& error) {
  logger().warn("each side keeps its own names: {}", error.what());
}

ViewDiff diff_views(const View* before, const View* after, Engine& engine, bool with_values) {
  static const View nothing;
  ViewDiff diff{before, after};
  find_common_terms(diff);
  const auto& common = diff.in_common_terms;
  const View& one = common ? common->front() : before != nullptr ? *before : nothing;
  const View& other = common ? common->back() : after != nullptr ? *after : nothing;
  if (!common) diff.config = config_changes(one.checkpoint, other.checkpoint);
  diff.files = file_changes(one.checkpoint, other.checkpoint, engine);

  std::vector<TensorPair> alike;
  for (const SharedTensor& entry : one.tensors) {
    const auto& [name, tensor] = *entry;
    if (const Tensor* found = tensor_called(other, name))
      (storage_form(tensor) == storage_form(*found) ? alike : diff.changed)
          .push_back({name, tensor, *found});
    else
      diff.removed.push_back(*entry);
  }
  for (const SharedTensor& entry : other.tensors)
    if (tensor_called(one, entry->name) == nullptr) diff.added.push_back(*entry);

  const std::vector<bool> same = have_same_bytes(alike, engine);
  for (size_t i = 0; i < alike.size(); ++i) {
    if (same[i])
      ++diff.unchanged;
    else
      diff.changed.push_back(alike[i]);
  }
  RenameFinder(diff, engine).run();

  std::ranges::stable_sort(diff.added, natural_less, &NamedTensor::name);
  std::ranges::stable_sort(diff.removed, natural_less, &NamedTensor::name);
  std::ranges::stable_sort(diff.renamed, natural_less, &Renaming::from);
  std::ranges::stable_sort(diff.changed, natural_less, &TensorPair::name);
  diff.is_measured = with_values;
  if (!with_values) return diff;
  std::vector<TensorPair> scaled;
  scaled.reserve(diff.changed.size());
  for (const TensorPair& pair : diff.changed) {
    const std::string name(pair.name);
    scaled.push_back({pair.name, with_own_scales(one, name), with_own_scales(other, name)});
  }
  diff.values = compare_values(scaled, engine);
  diff.survivals = measure_survivals(other, engine);
  return diff;
}

const View* view_called(const Plan& plan, const std::string& name) {
  const auto found = std::ranges::find(plan.views, name, &View::name);
  return found != plan.views.end() ? &*found : nullptr;
}

}  // namespace

std::vector<ViewDiff> diff_plans(const Plan& before, const Plan& after, Engine& engine,
                                 bool with_values) {
  if (before.views.size() == 1 && after.views.size() == 1)
    return {diff_views(&before.views.front(), &after.views.front(), engine, with_values)};
  if (std::ranges::none_of(
          before.views, [&](const View& view) { return view_called(after, view.name) != nullptr; }))
    fail("the targets have {} and {}, and no name in common; choose with --view NAME",
         count_of(before.views.size(), "view"), count_of(after.views.size(), "view"));
  std::vector<ViewDiff> diffs;
  diffs.reserve(before.views.size());
  for (const View& view : before.views)
    diffs.push_back(diff_views(&view, view_called(after, view.name), engine, with_values));
  for (const View& view : after.views)
    if (view_called(before, view.name) == nullptr)
      diffs.push_back(diff_views(nullptr, &view, engine, with_values));
  return diffs;
}

}  // namespace graftfs
