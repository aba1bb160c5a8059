#include "overlay/dialect/repack.h"

#include <algorithm>

#include "base/text.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/quant/stored_weights.h"

namespace graftfs {
namespace {

// The value of `repack` for a family of schemes, and a scheme of it that loses little.
struct RepackTarget {
  std::string_view name, scheme;
};

RepackTarget repack_target(SchemeFamily family) {
  if (family == SchemeFamily::Ggml) return {"gguf", "gguf-q8_0"};
  if (family == SchemeFamily::Mlx) return {"mlx", "mlx-q8"};
  return {"compressed-tensors", "fp8"};
}

std::string name_of_form(const Tensor& weight) {
  const QuantFormat* format = format_of(weight);
  return format != nullptr ? format->name : std::string(dtype_name(weight.dtype()));
}

// Whether `quantize` would decode the weight, or has it decoded, only to give it another format.
bool is_rounded_again(const Checkpoint& model, const Tensors::value_type& entry,
                      SchemeFamily family) {
  const Tensor* stored = find_stored_form(model, entry.first);
  const Tensor& weight = stored != nullptr ? *stored : entry.second;
  if (!is_encoded(weight) || (stored == nullptr && family != SchemeFamily::Ggml)) return false;
  const QuantFormat* format = format_of(weight);
  // The experts of gpt-oss keep their codes in every scheme of GGUF.
  if (stored == nullptr && format != nullptr && format->declaration->method == QuantMethod::Mxfp4)
    return false;
  return scheme_family_of(weight) != family;
}

// Runs the step and the checks of its result, and leaves no trace of them.
bool would_repack(const Checkpoint& model, SchemeFamily family, StepContext& context) {
  Diagnostics& diagnostics = context;
  Diagnostics earlier = std::exchange(diagnostics, {});
  const bool optional = std::exchange(context.optional, false);
  bool succeeds = false;
  try {
    const Node arguments = Node::of_map({{"exact", Node::of_plain("true", "")}}, "");
    Checkpoint moved = dialect_of(family).repack(model, arguments, context);
    moved.dialect->after_step({model.tensors.begin(), model.tensors.end()}, moved);
    moved.dialect->check(moved, context, context.threads);
    succeeds = !Policy{.loader = model.loader, .allowed = model.allowed}.apply(context);
  } catch (const OutOfDescriptors&) {
    throw;
  } catch (const Error&) {
    succeeds = false;
  }
  diagnostics = std::move(earlier);
  context.optional = optional;
  return succeeds;
}

}  // namespace

bool restore_for_repack(Checkpoint& model, StepContext& context) {
  refuse_unknown_quantization(model);
  for (const auto& [name, known] : model.decoded) {
    if (find_stored_form(model, name) != nullptr) model.tensors.at(name) = known->stored;
    restore_companions(model.tensors, name, *known);
  }
  model.decoded.clear();
  // The scales of a GGUF model stay tensors of their own, since it has no other way to go.
  if (model.dialect != &llama_cpp_dialect())
    for (const std::string& name : names_in(model.tensors))
      if (model.tensors.contains(name)) model.dialect->join_scales(model.tensors, name);
  if (std::ranges::any_of(model.tensors,
                          [](const auto& entry) { return is_encoded(entry.second); }))
    return true;
  for (const auto& [name, tensor] : model.tensors) tensor.dtype();  // An absent tensor throws.
  if (!context.optional)
    fail(
        "no weight is quantized, or still as it was before `dequantize`, so there are no codes to "
        "move; use `quantize` in place of this step");
  return false;
}

void RepackAccount::add_moved(const Tensor& stored, const CodeRows* rows, const Tensor& moved,
                              bool keeps_input_scale) {
  std::string from = name_of_form(stored);
  if (const QuantFormat* old = format_of(stored); old != nullptr && from == name_of_form(moved))
    from = fmt::format("{} {}", old->declaration->name, from);
  ++moves_[{std::move(from), name_of_form(moved)}];
  moved_values_ += element_count(moved.shape());
  if (!keeps_input_scale && find_input_scale(stored) != nullptr) ++lost_input_scales_;
  if (!exact_ || rows == nullptr) return;
  const QuantFormat* format = format_of(moved);
  const bool has_wide_scales = family_ == SchemeFamily::Mlx &&
                               format->encoding.scale_dtype == Dtype::F32 &&
                               (stored.dtype() != Dtype::F32 || rows->has_zero_points());
  if (has_wide_scales ||
      (moved.dtype() == Dtype::Q5_0 && rows->has_zero_points() && rows->encoding.bits == 4))
    ++grown_;
}

Tensor RepackAccount::add_decoded(const ModelLayout& layout, const std::string& name,
                                  const Tensor& stored, const Error& cause) {
  const QuantFormat* format = format_of(stored);
  const bool has_blocks = scheme_family_of(stored) == SchemeFamily::Ggml;
  const Dtype dtype = has_blocks                          ? (exact_ ? Dtype::F32 : Dtype::F16)
                      : exact_ && format->problem.empty() ? format->encoding.rounding
                                                          : stored.dtype();
  Decoded& kind =
      decoded_.try_emplace(cause.what(), Decoded{name, name_of_form(stored), dtype, cause.way_out})
          .first->second;
  ++kind.count;
  if (!layout.is_embedding(name) && !layout.is_head(name)) {
    if (kind.values == 0) std::tie(kind.name, kind.form) = std::pair(name, name_of_form(stored));
    kind.values += element_count(stored.shape());
  }
  return decode(stored, dtype);
}

void RepackAccount::close(Diagnostics& diagnostics) const {
  const RepackTarget target = repack_target(family_);
  uint64_t values = 0;
  for (const auto& entry : decoded_) values += entry.second.values;
  if (!decoded_.empty() && (values > moved_values_ || moves_.empty())) {
    const auto& [cause, kind] = *std::ranges::max_element(decoded_, {}, [](const auto& entry) {
      return std::pair(entry.first != kFusedWithDecoded, entry.second.values);
    });
    const std::string start =
        fmt::format("{} ({}) cannot move to {}: {}", kind.name, kind.form, target.name, cause);
    if (kind.way_out.kind != WayOut::Kind::None)
      fail(kind.way_out, "{}; `exact: false` allows that", start);
    fail(
        "{}; to round the weights again, put `dequantize` and then `quantize: {}` in place of "
        "this step",
        start, target.scheme);
  }
  for (const auto& [forms, count] : moves_)
    diagnostics.report(code::kStepNote, "moved the codes of {} from {} to {}",
                       count_of(count, "weight"), forms.first, forms.second);
  for (const auto& [cause, kind] : decoded_)
    diagnostics.report(code::kStepNote, "decoded {} to {}, such as {} ({}): {}",
                       count_of(kind.count, "weight"), dtype_name(kind.dtype), kind.name, kind.form,
                       cause);
  if (grown_ > 0)
    diagnostics.report(
        code::kStepNote, "to stay exact, {} got {}; `exact: false` makes a smaller model",
        count_of(grown_, "weight"),
        family_ == SchemeFamily::Mlx ? "scales and biases in F32, in which mlx-lm then computes"
                                     : "a fifth bit for the zero points");
  if (lost_input_scales_ > 0)
    diagnostics.report(code::kStepNote,
                       "left out the input scales of {}, for which {} has no place",
                       count_of(lost_input_scales_, "weight"), target.name);
}

void drop_cache_scales(Tensors& tensors, Diagnostics& diagnostics) {
  if (const size_t dropped = drop_leftover_scales(tensors))
    diagnostics.report(code::kStepNote,
                       "left out {} that the format has no place for, such as KV-cache scales",
                       count_of(dropped, "tensor"));
}

void point_to_repack(const Checkpoint& model, const SchemeEntry& scheme, StepContext& context) {
  const auto is_rounded = [&](const auto& entry) {
    return is_rounded_again(model, entry, scheme.family);
  };
  if (std::ranges::any_of(model.tensors, is_rounded) && would_repack(model, scheme.family, context))
    context.report(code::kStepNote,
                   "{} starts from decoded weights; `repack: {}` in place of this step would move "
                   "their codes, and keep their values",
                   scheme.name, repack_target(scheme.family).name);
}

}  // namespace graftfs
