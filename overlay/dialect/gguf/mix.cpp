
#include <algorithm>
#include <utility>

#include "base/error.h"
#include "overlay/dialect/gguf/companions.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/model/quant/forms.h"

namespace graftfs {
namespace {

constexpr std::string_view kFileTypeKey = "general.file_type";
constexpr uint32_t kF32FileType = 0, kMxfp4FileType = 38, kQuantizationVersion = 2;

bool is_attention_value(std::string_view name) {
  return contains_any(
      name, {"attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight"});
}

// The first and last eighth of the layers get more bits, and so does every third in between.
bool is_favoured(uint64_t place, uint64_t count) {
  return place < count / 8 || place >= 7 * count / 8 || (place - count / 8) % 3 == 2;
}

Dtype fitting_type(Dtype wanted, uint64_t columns) {
  if (columns % dtype_block(wanted) == 0) return wanted;
  const Dtype smaller = wanted == Dtype::Q4_K   ? Dtype::Q5_0
                        : wanted == Dtype::Q5_K ? Dtype::Q5_1
                                                : Dtype::Q8_0;
  return columns % dtype_block(smaller) == 0 ? smaller : Dtype::F16;
}

class TypeChooser {
 public:
  TypeChooser(const Checkpoint& model, const SchemeEntry& mix)
      : mix_(mix),
        head_(model.tensors.contains("output.weight") ? "output.weight" : "token_embd.weight"),
        blocks_(gguf_of(model).count("block_count")),
        has_eight_experts_(gguf_of(model).count("expert_count") == 8) {
    const GgufModel& gguf = gguf_of(model);
    const bool shares_heads =
        gguf.count("attention.head_count") != gguf.count("attention.head_count_kv");
    is_70b_ = blocks_ == 80 &&
              (gguf.architecture() == "qwen2" || (gguf.architecture() == "llama" && shares_heads));
    for (const auto& entry : model.tensors)
      if (is_attention_value(entry.first)) values_.emplace_back(entry.first);
    std::ranges::sort(values_, natural_less);
  }

  Dtype choose(std::string_view name, uint64_t columns) const {
    if (!is_block_type(mix_.main_dtype)) return mix_.main_dtype;
    if (name == head_)
      return mix_.main_dtype == Dtype::Q8_0 || columns % dtype_block(mix_.main_dtype) != 0
                 ? Dtype::Q8_0
                 : Dtype::Q6_K;
    // With eight experts, attention is a small part of the model.
    if (has_eight_experts_ && (is_attention_value(name) || contains(name, "attn_k.weight")))
      return Dtype::Q8_0;
    if (has_eight_experts_ && mix_.main_dtype == Dtype::Q4_K &&
        contains(name, "attn_output.weight"))
      return Dtype::Q5_K;
    if (is_attention_value(name)) {
      const uint64_t place =
          std::ranges::lower_bound(values_, name, natural_less) - values_.begin();
      const Dtype dtype = by_place(place, values_.size(), 4);
      return is_70b_ && dtype == Dtype::Q4_K ? Dtype::Q5_K : dtype;
    }
    const auto block = block_of(name);
    return block && contains(name, "ffn_down") ? by_place(block->number, blocks_, blocks_ / 8)
                                               : mix_.main_dtype;
  }

 private:
  Dtype by_place(uint64_t place, uint64_t count, uint64_t first_ones) const {
    if (mix_.name.ends_with("_k_m") && is_favoured(place, count)) return Dtype::Q6_K;
    if (mix_.name == "gguf-q4_k_s" && place < first_ones) return Dtype::Q5_K;
    return mix_.main_dtype;
  }

  const SchemeEntry& mix_;
  std::string_view head_;
  uint64_t blocks_;
  bool has_eight_experts_, is_70b_;
  std::vector<std::string_view> values_;
};

// A weight that was decoded and then left alone is stored as before, so that it is rounded only
// once more, or not at all.
void undo_decoding(Checkpoint& model) {
  for (const auto& entry : model.decoded)
    if (const Tensor* stored = find_stored_form(model, entry.first);
        stored != nullptr && (holds_gguf_codes(*stored) || has_joined_scales(*stored)))
      model.tensors.at(entry.first) = *stored;
  split_gguf_scales(model.tensors);
}

// A scale of the weight's own stays beside it, so it needs no thought here.
Tensor in_type(const Tensor& tensor, Dtype dtype) {
  if (tensor.dtype() == dtype) return tensor;
  if (is_plain_float(tensor.dtype())) return encode_ggml(tensor, dtype);
  return encode_ggml(decode_ggml(tensor, is_block_type(dtype) ? Dtype::F32 : dtype), dtype);
}

}  // namespace

bool takes_part_in_mix(std::string_view name, const Tensor& tensor) {
  return tensor.shape().size() >= 2 && name.ends_with(".weight") &&
         !contains_any(name, {"_norm.weight", "ffn_gate_inp", "ssm_conv1d"});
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

void apply_mix(Checkpoint& model, const SchemeEntry& mix, Diagnostics& diagnostics) {
  if (gguf_of(model).family().empty())
    fail("graftfs does not know which tensors of the architecture '{:.100}' may be quantized",
         gguf_of(model).architecture());
  undo_decoding(model);
  const DecodedWeights decoded = std::exchange(model.decoded, {});
  const TypeChooser chooser(model, mix);
  std::map<std::pair<Dtype, Dtype>, uint64_t> fallbacks;
  uint64_t kept = 0, requantized = 0;
  for (auto& [name, tensor] : model.tensors) {
    if (!takes_part_in_mix(name, tensor)) continue;
    if (tensor.dtype() == Dtype::MXFP4 && !decoded.contains(name)) {
      ++kept;
      continue;
    }
    const uint64_t columns = tensor.shape().back();
    // ggml takes a matrix of one row for a vector.
    if (is_block_type(mix.main_dtype) && element_count(tensor.shape()) == columns) continue;
    const Dtype wanted = chooser.choose(name, columns), dtype = fitting_type(wanted, columns);
    if (dtype != wanted) ++fallbacks[{wanted, dtype}];
    if (holds_gguf_codes(tensor) && is_block_type(dtype) && dtype != tensor.dtype()) ++requantized;
    tensor = with_context(name, [dtype, own = tensor] { return in_type(own, dtype); });
  }
  const uint32_t file_type =
      kept > 0 && !is_block_type(mix.main_dtype) ? kMxfp4FileType : mix.file_type;
  gguf_of(model).quantized_file_type.reset();
  gguf_of(model).keys.insert_or_assign(std::string(kFileTypeKey),
                                       GgufValue(GgufType::U32, file_type));
  gguf_of(model).keys.insert_or_assign("general.quantization_version",
                                       GgufValue(GgufType::U32, kQuantizationVersion));

  for (const auto& [types, count] : fallbacks)
    diagnostics.report(code::kStepNote,
                       "{} in place of {} for {}, whose rows are no multiple of {}",
                       dtype_name(types.second), dtype_name(types.first), count_of(count, "tensor"),
                       dtype_block(types.first));
  if (requantized > 0)
    diagnostics.report(code::kStepNote,
                       "quantized {} a second time, which loses more than starting from floats",
                       count_of(requantized, "tensor"));
  if (kept > 0)
    diagnostics.report(code::kStepNote, "MXFP4 stays for {} of experts", count_of(kept, "stack"));
}

}  // namespace graftfs
