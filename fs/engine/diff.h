#pragma once

// What `diff` finds. A quantized weight and its scales count as one tensor.

#include <optional>
#include <string>
#include <vector>

#include "fs/engine/compare.h"
#include "overlay/plan/plan.h"
#include "overlay/report/config_diff.h"
#include "overlay/report/json_writer.h"
#include "overlay/report/terminal.h"
#include "overlay/steps/selection.h"

namespace graftfs {

struct DiffOptions {
  bool values = false;
  unsigned threads = 1;
};

// Lists are in natural order.
struct ViewDiff {
  const View *before, *after;  // One is null for a view that the other target lacks.
  std::vector<NamedTensor> added, removed;
  std::vector<Renaming> renamed;
  std::vector<TensorPair> changed;
  std::vector<std::optional<ValueSums>> values;  // For each changed tensor, if asked for.
  size_t unchanged = 0;
  std::vector<ConfigChange> config;

  bool same() const;
};

// Two single views are compared whatever their names. Otherwise views are paired by name.
std::vector<ViewDiff> diff_plans(const Plan& before, const Plan& after, const DiffOptions& options);

std::string diff_text(const std::vector<ViewDiff>& diffs, bool fold, const Terminal& terminal);
void write_diff_json(const std::vector<ViewDiff>& diffs, const TextSink& sink);

}  // namespace graftfs
