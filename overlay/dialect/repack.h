#pragma once

// What the dialects share of the `repack` step.

#include <map>

#include "overlay/dialect/dialect.h"
#include "overlay/model/quant/code_rows.h"

namespace graftfs {

inline constexpr std::string_view kFusedWithDecoded =
    "loaders need it in one form with other weights, whose codes cannot have that form";

// Gives each decoded weight that no step has changed its stored form again. Returns whether any
// weight is then quantized, and throws if none is, unless the step is optional.
bool restore_for_repack(Checkpoint& model, StepContext& context);

// Keeps account of the weights that move, and of those that can only stay exact by being decoded.
class RepackAccount {
 public:
  RepackAccount(SchemeFamily family, bool exact) : family_(family), exact_(exact) {}

  bool is_exact() const { return exact_; }

  // `rows` are those of `stored`, if it has any.
  void add_moved(const Tensor& stored, const CodeRows* rows, const Tensor& moved,
                 bool keeps_input_scale);

  // Returns the weight decoded. Throws if it cannot be.
  Tensor add_decoded(const ModelLayout& layout, const std::string& name, const Tensor& stored,
                     const Error& cause);

  // Throws if the model would hardly be quantized any more. Otherwise it says what was done.
  void close(Diagnostics& diagnostics) const;

 private:
  struct Decoded {
    std::string name, form;  // Of the first.
    Dtype dtype;
    WayOut way_out;
    uint64_t count = 0, values = 0;  // An embedding or a head adds no values.
  };

  SchemeFamily family_;
  bool exact_;
  std::map<std::pair<std::string, std::string>, uint64_t> moves_;  // From a form to a form.
  std::map<std::string, Decoded> decoded_;                         // By the cause.
  uint64_t moved_values_ = 0, grown_ = 0, lost_input_scales_ = 0;
};

// Returns why `quantize` by default leaves alone a matrix that it could take, or "".
std::string_view reason_to_stay_plain(const Tensors& tensors, const ModelLayout& layout,
                                      const std::string& name, SchemeFamily family);

// Removes the scales of a KV cache for a format that has no place for them, and says so.
void drop_cache_scales(Tensors& tensors, Diagnostics& diagnostics);

// Reports it if `repack` would keep values of the model that this scheme would round again.
void point_to_repack(const Checkpoint& model, const SchemeEntry& scheme, StepContext& context);

}  // namespace graftfs
