#include "overlay/dialect/gguf/mix.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "codec/ggml.h"
#include "overlay/dialect/gguf/companions.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/model/quant/forms.h"

namespace graftfs {
namespace {

constexpr uint32_t kF32FileType = 0, kMxfp4FileType = 38, kQuantizationVersion = 2;

// A tensor that has such a type already may keep it, so this sees only those that change.
void require_encoders(const TypesByName& changes) {
  const std::vector<Dtype> known = mixable_types();
  std::map<Dtype, Names> refused;
  for (const auto& [name, dtype] : changes)
    if (std::ranges::count(known, dtype) == 0) refused[dtype].push_back(name);
  if (refused.empty()) return;
  Names causes, choices;
  for (const auto& [dtype, names] : refused)
    causes.push_back(
        fmt::format("{} (for {}{})", dtype_name(dtype), names.front(),
                    names.size() > 1 ? fmt::format(" and {} more", names.size() - 1) : ""));
  for (const Dtype dtype : known) choices.emplace_back(dtype_name(dtype));
  fail("types: graftfs cannot encode {}; it has {}", fmt::join(causes, ", "),
       fmt::join(choices, ", "));
}

// Returns the chosen types that their tensors lack.
TypesByName changes_of_type(const Tensors& tensors, const TypesByName& chosen, bool has_imatrix,
                            Diagnostics& diagnostics) {
  TypesByName changes;
  uint64_t requantized = 0, unweighted = 0;
  for (const auto& [name, dtype] : chosen) {
    const Tensor& tensor = tensors.at(name);
    if (dtype != tensor.dtype()) {
      changes.emplace(name, dtype);
      if (holds_gguf_codes(tensor) && is_block_type(dtype)) ++requantized;
    } else if (has_imatrix && blocks_use_importances(dtype)) {
      ++unweighted;
    }
  }
  if (requantized > 0)
    diagnostics.report(code::kStepNote,
                       "quantized {} a second time, which loses more than starting from floats",
                       count_of(requantized, "tensor"));
  if (unweighted > 0)
    diagnostics.report(code::kStepNote,
                       "the imatrix does nothing for {} that had the wanted type already",
                       count_of(unweighted, "tensor"));
  return changes;
}

void change_types(Checkpoint& model, const TypesByName& changes,
                  const std::optional<Imatrix>& imatrix, Diagnostics& diagnostics) {
  if (changes.empty()) return;
  require_encoders(changes);
  Names weighted;
  for (const auto& [name, dtype] : changes)
    if (blocks_use_importances(dtype)) weighted.push_back(name);
  const Tensors importances =
      imatrix && !weighted.empty() ? imatrix->importances(model, weighted, diagnostics) : Tensors();
  for (const auto& change : changes) {
    Tensor& tensor = model.tensors.at(change.first);
    const auto own = importances.find(change.first);
    tensor = with_context(change.first, [&] {
      return in_ggml_type(tensor, change.second, own != importances.end() ? &own->second : nullptr);
    });
  }
  // The source's keys tell of tensors that are now gone.
  GgufKeys& keys = gguf_of(model).keys;
  std::erase_if(keys, [](const auto& key) { return key.first.starts_with("quantize.imatrix."); });
  if (imatrix) imatrix->record(keys);
}

}  // namespace

void fit_types_to_rows(const Tensors& tensors, TypesByName& chosen, Diagnostics& diagnostics) {
  std::map<std::pair<Dtype, Dtype>, uint64_t> fallbacks;
  for (auto& [name, dtype] : chosen) {
    if (!is_block_type(dtype)) continue;
    const Dtype wanted = std::exchange(dtype, fitting_type(dtype, tensors.at(name).shape().back()));
    if (dtype != wanted) ++fallbacks[{wanted, dtype}];
  }
  for (const auto& [types, count] : fallbacks)
    diagnostics.report(code::kStepNote,
                       "{} in place of {} for {}, whose rows are no multiple of {}",
                       dtype_name(types.second), dtype_name(types.first), count_of(count, "tensor"),
                       dtype_block(types.first));
}

void undo_decoding(Checkpoint& model) {
  for (const auto& entry : model.decoded)
    if (const Tensor* stored = find_stored_form(model, entry.first);
        stored != nullptr && (holds_gguf_codes(*stored) || has_joined_scales(*stored)))
      model.tensors.at(entry.first) = *stored;
  split_gguf_scales(model.tensors);
}

Tensor in_ggml_type(const Tensor& tensor, Dtype dtype, const Tensor* importances) {
  if (tensor.dtype() == dtype) return tensor;
  if (is_plain_float(tensor.dtype())) return encode_ggml(tensor, dtype, importances);
  return encode_ggml(decode_ggml(tensor, is_block_type(dtype) ? Dtype::F32 : dtype), dtype,
                     importances);
}

void set_file_type(GgufModel& gguf, uint32_t file_type) {
  gguf.quantized_file_type.reset();
  gguf.keys.insert_or_assign(std::string(kFileTypeKey), GgufValue(GgufType::U32, file_type));
  gguf.keys.insert_or_assign("general.quantization_version",
                             GgufValue(GgufType::U32, kQuantizationVersion));
}

void settle_file_type(Checkpoint& model) {
  GgufModel& gguf = gguf_of(model);
  const auto key = gguf.keys.find(kFileTypeKey);
  if (key == gguf.keys.end() || (model.decoded.empty() && !gguf.quantized_file_type)) return;
  if (std::ranges::any_of(model.tensors,
                          [](const auto& entry) { return holds_gguf_codes(entry.second); })) {
    if (const auto before = std::exchange(gguf.quantized_file_type, {})) key->second = *before;
    return;
  }
  for (const auto& [name, weight] : model.decoded) {
    if (!is_encoded(weight->stored)) continue;
    if (!gguf.quantized_file_type) gguf.quantized_file_type = key->second;
    const Dtype dtype = model.tensors.at(name).dtype();
    key->second = GgufValue(
        GgufType::U32, dtype == Dtype::F32
                           ? kF32FileType
                           : find_scheme(dtype == Dtype::F16 ? "gguf-f16" : "gguf-bf16").file_type);
    return;
  }
}

void apply_mix(Checkpoint& model, const SchemeEntry& mix, const GivenTypes& given,
               const std::optional<Imatrix>& imatrix, Diagnostics& diagnostics) {
  if (gguf_of(model).family().empty())
    fail("graftfs does not know which tensors of the architecture '{:.100}' may be quantized",
         gguf_of(model).architecture());
  undo_decoding(model);
  const DecodedWeights decoded = std::exchange(model.decoded, {});
  TypesByName chosen = choose_types(model, mix, given.types, imatrix.has_value());
  const uint64_t kept = std::erase_if(chosen, [&](const auto& entry) {
    return model.tensors.at(entry.first).dtype() == Dtype::MXFP4 &&
           !decoded.contains(entry.first) && !given.types.contains(entry.first);
  });
  fit_types_to_rows(model.tensors, chosen, diagnostics);
  change_types(model, changes_of_type(model.tensors, chosen, imatrix.has_value(), diagnostics),
               imatrix, diagnostics);
  set_file_type(gguf_of(model), given.file_type.value_or(kept > 0 && !is_block_type(mix.main_dtype)
                                                             ? kMxfp4FileType
                                                             : mix.file_type));
  if (kept > 0)
    diagnostics.report(code::kStepNote, "MXFP4 stays for {} of experts", count_of(kept, "stack"));
}

}  // namespace graftfs
