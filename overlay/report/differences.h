#pragma once

// What `diff` finds. A quantized weight and its scales count as one tensor.

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "overlay/model/checkpoint.h"
#include "overlay/plan/plan.h"
#include "overlay/recipe/selection.h"
#include "overlay/report/json_writer.h"
#include "overlay/report/terminal.h"

namespace graftfs {

struct ConfigChange {
  std::string file, key;  // The key is a dotted path.
  std::optional<Json> before, after;
};

// Compares the configs of the model, an adapter and generation, and GGUF's keys, in any order.
std::vector<ConfigChange> config_changes(const Checkpoint& before, const Checkpoint& after);

// Compares the keys of two headers, which `file` names.
std::vector<ConfigChange> header_changes(const std::string& file, const Json& before,
                                         const Json& after);

// A tensor of the first target and one of the second. `name` is for errors.
struct TensorPair {
  std::string_view name;
  Tensor before, after;
};

// Returns equal text for tensors that are stored in parts of the same dtypes and shapes.
std::string storage_form(const Tensor& tensor);

// Sorts the parts by suffix, since a step and a source may list them in different orders.
std::vector<QuantizedPart> sorted_parts(const Tensor& quantized);

// Sums over the elements a of one tensor and b of another. Figures are NaN where undefined.
struct ValueSums {
  double largest_error = 0, error_squares = 0, before_squares = 0, after_squares = 0, products = 0;

  void add(const ValueSums& other);
  bool are_finite() const;
  double max_error() const;
  double relative_rms() const;
  double cosine() const;
};

// What became of the change to the weights that `quantize: same` encoded again. The sums are of
// squared distances between the decoded weight, the wanted one and the result.
struct Survival {
  uint64_t tensors = 0;
  double wanted = 0, made = 0, missed = 0;

  void add(const Survival& other);
  // The part of the wanted change that the result has, by projection. NaN if none was wanted.
  double share() const { return (wanted + made - missed) / (2 * wanted); }
  // The rest of the result's change, against the size of the wanted one.
  double noise() const;
};

struct FileChange {
  std::string name;
  std::string_view change;  // "added", "removed" or "changed".
};

// The lists are in natural order until sort_by_change() is called.
struct ViewDiff {
  const View *before, *after;  // One is null for a view that the other target lacks.
  std::vector<NamedTensor> added, removed;
  std::vector<Renaming> renamed;
  std::vector<TensorPair> changed;
  std::vector<std::optional<ValueSums>> values;    // For each changed tensor, if asked for.
  std::map<std::string_view, Survival> survivals;  // By tensor, if values were asked for.
  size_t unchanged = 0;
  std::vector<ConfigChange> config;
  std::vector<FileChange> files;  // Only files that hold neither weights nor a config.

  // Set if only one view is GGUF. These are then the two views as they were compared.
  std::shared_ptr<const std::array<View, 2>> in_common_terms = {};

  bool is_measured = false;  // Values were asked for.
  bool is_sorted_by_change = false;

  bool same() const;

  // Puts the changed tensors in order of their relative RMS, the largest first.
  void sort_by_change();
};

// The figures of all tensors that have some, and how many differing tensors have none.
struct ValueTotal {
  explicit ValueTotal(const ViewDiff& diff);

  uint64_t left_out() const { return undecoded + reshaped + not_finite + added + removed; }

  ValueSums sums;
  uint64_t measured = 0, undecoded = 0, reshaped = 0, not_finite = 0, added, removed;
};

std::string diff_text(const std::vector<ViewDiff>& diffs, bool fold, const Terminal& terminal);
void write_diff_json(const std::vector<ViewDiff>& diffs, const TextSink& sink);

}  // namespace graftfs
