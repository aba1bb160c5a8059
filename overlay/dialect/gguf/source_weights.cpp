#include "overlay/dialect/gguf/source_weights.h"

#include <algorithm>

#include "codec/arithmetic.h"
#include "overlay/dialect/gguf/block_keys.h"
#include "overlay/dialect/gguf/companions.h"
#include "overlay/model/layout/experts.h"
#include "overlay/model/layout/stock.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/model/quant/forms.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// A weight that was joined with its scale has a tensor of the GGUF as its first part.
const Tensor& gguf_codes(const Tensor& weight) {
  return weight.quantized() != nullptr ? weight.quantized()->parts.front().tensor : weight;
}

Tensor with_gguf_codes(const Tensor& weight, Tensor codes) {
  if (weight.quantized() == nullptr) return codes;
  Quantized result = *weight.quantized();
  result.parts.front().tensor = codes;
  return {weight.dtype(), codes.shape(), std::move(result)};
}

}  // namespace

std::vector<float> values_of_small(const Tensor& tensor) {
  constexpr uint64_t kMostValues = 1 << 20;
  if (!is_plain_float(tensor.dtype()) || element_count(tensor.shape()) > kMostValues)
    fail("{} {} is not a list of at most {}", dtype_name(tensor.dtype()),
         shape_text(tensor.shape()), count_of(kMostValues, "float"));
  return floats_in(tensor.dtype(), bytes_of(read_all(*tensor.data())));
}

void require_known_conversion(const GgufModel& gguf, std::string_view cure) {
  if (gguf.family().empty())
    fail("graftfs does not know how the weights of the architecture '{:.100}' are converted; {}",
         gguf.architecture(), cure);
  if (const Names rotated = rotated_tensors(gguf); !rotated.empty())
    fail("{:.100} is stored with a Hadamard rotation, which graftfs does not undo; {}",
         rotated.front(), cure);
  if (gguf.count("block_count") > kMaxGgufLayers)
    fail("llama.cpp reads at most {} blocks, and not {}", kMaxGgufLayers,
         gguf.count("block_count"));
}

SourceWeights::SourceWeights(Tensors tensors, const GgufModel& gguf, const ModelLayout& layout)
    : tensors_(std::move(tensors)),
      layout_(layout),
      settings_(layout.config(), gguf_entry_for(layout)),
      context_{settings_, gguf},
      inventory_(find_inventory(layout, true)) {
  for (const std::string& name : names_in(tensors_)) {
    if (!tensors_.contains(name)) continue;  // It was the scale of an earlier weight.
    with_context(name, [&] {
      join_gguf_scales(tensors_, name);
      if (name.ends_with(".ffn_down_exps.weight") && has_router_factors(tensors_, name) &&
          !tensors_.contains(fmt::format("{}.scale", module_of(name))))
        fail("the router's factor for each expert is merged with it; start from the safetensors");
      unfuse(name);
    });
  }
  for (const auto& entry : tensors_) untaken_.insert(untaken_.end(), entry.first);
}

void SourceWeights::unfuse(const std::string& name) {
  const GgufModel& gguf = context_.gguf;
  const std::string_view kind = leaf_of(parent_of(name)), block = parent_of(parent_of(name));
  const Tensor whole = tensors_.at(name);
  Fusion fusion{name, {}, kind == "ffn_gate_up_exps" ? size_t{1} : 0};
  if (!block_of(name) || !is_one_of(leaf_of(name), {"weight", "bias"}) ||
      whole.shape().size() <= fusion.axis)
    return;
  const uint64_t side = whole.shape()[fusion.axis];
  // The first part has the rows that the others leave.
  std::vector<std::pair<std::string_view, uint64_t>> parts;
  if (kind == "attn_qkv_gate") {
    parts = {{"attn_qkv", 0}, {"attn_gate", gguf.count("ssm.inner_size")}};
  } else if (kind == "ssm_beta_alpha") {
    parts = {{"ssm_beta", 0}, {"ssm_alpha", side / 2}};
  } else if (kind == "ffn_gate_up_exps" &&
             !gguf.family().at("layer").contains("experts.gate_up_proj")) {
    parts = {{"ffn_gate_exps", 0}, {"ffn_up_exps", side / 2}};
  } else if (kind == "attn_qkv" && !gguf.family().at("layer").contains("self_attn.qkv_proj") &&
             !tensors_.contains(fmt::format("{}.ssm_out.weight", block))) {
    const uint64_t rows = count_for_block(gguf, block_of(name)->number, "attention.head_count_kv") *
                          settings_.count("head_size");
    parts = {{"attn_q", 0}, {"attn_k", rows}, {"attn_v", rows}};
  } else {
    return;
  }
  uint64_t rest = side, start = 0;
  for (const auto& part : parts) rest -= std::min(rest, part.second);
  if (rest == 0) fail("its shape {} does not fit the keys", shape_text(whole.shape()));
  parts.front().second = rest;
  tensors_.erase(name);
  for (const auto& [part, length] : parts) {
    fusion.parts.push_back(fmt::format("{}.{}.{}", block, part, leaf_of(name)));
    add_tensor(tensors_, fusion.parts.back(),
               with_gguf_codes(whole, cut(gguf_codes(whole), fusion.axis, start, length)));
    start += length;
  }
  fusions_.push_back(std::move(fusion));
}

std::vector<SourceWeights::Implied> SourceWeights::implied() const {
  const GgufModel& gguf = context_.gguf;
  const Json& of_mtp = value_at(gguf.family(), "mtp");
  const uint64_t layers = gguf.layers(),
                 blocks = of_mtp.is_null() ? layers : gguf.count("block_count");
  const bool is_layer = gguf.family().contains("mtp_is_a_layer");
  std::vector<Implied> all;
  if (!inventory_) return all;
  for (const ImpliedTensor& tensor : inventory_->tensors) {
    if (tensor.is_in_memory || !tensor.is_for_text) continue;
    const uint64_t count = tensor.lengths.empty() ? 1 : blocks,
                   entries = tensor.lengths.size() < 2 ? 1 : gguf.count("expert_count");
    if (entries > kMaxTensors || all.size() + count * entries > kMaxTensors)
      fail("its keys imply more than {}", count_of(kMaxTensors, "tensor"));
    for (uint64_t layer = 0; layer < count; ++layer) {
      const bool is_mtp = !tensor.lengths.empty() && layer >= layers;
      const std::optional<bool> is_needed = is_mtp ? std::nullopt : tensor.is_needed(layer);
      for (uint64_t entry = 0; entry < entries; ++entry) {
        std::string name = Shortage{&tensor, layer, 1, entry}.name();
        if (is_mtp && !is_layer)
          name = fmt::format("mtp.layers.{}{}", layer - layers, cut_at_layer(name)->rest);
        all.push_back({std::move(name), tensor.shape, is_needed});
      }
    }
  }
  const std::string head = is_layer ? fmt::format("model.layers.{}", layers) : "mtp";
  for (const auto& rule : of_mtp.items())
    all.push_back({fmt::format("{}.{}.weight", head, rule.key()), std::nullopt, std::nullopt});
  return all;
}

std::vector<NameMap::GgufName> SourceWeights::targets_of(const std::string& name) const {
  auto targets = layout_.names().in_gguf(name).value_or(std::vector<NameMap::GgufName>());
  // Older converters left these in one piece.
  for (const auto& [first, older] :
       {std::pair{".attn_k_b.weight", "attn_kv_b"}, {".attn_qkv.weight", "ssm_in"}})
    if (targets.size() > 1 && targets[0].name.ends_with(first))
      if (std::string whole =
              fmt::format("{}.{}.weight", parent_of(module_of(targets[0].name)), older);
          tensors_.contains(whole) && !tensors_.contains(targets[0].name))
        return {{std::move(whole), {}}};
  return targets;
}

Names SourceWeights::holders(const std::string& name) const {
  Names names;
  for (NameMap::GgufName& target : targets_of(name)) {
    if (!tensors_.contains(target.name)) return {};
    names.push_back(std::move(target.name));
  }
  return names;
}

std::optional<NamedTensor> SourceWeights::find_encoded(const std::string& name) const {
  for (const std::string& holder : holders(name))
    if (const Tensor& tensor = tensors_.at(holder); is_encoded(tensor))
      return NamedTensor{holder, tensor};
  return std::nullopt;
}

Tensor SourceWeights::expert_of(const Tensor& stack, uint64_t number) const {
  const uint64_t count = context_.gguf.count("expert_count");
  if (stack.shape().size() != 3 || stack.shape()[0] != count)
    fail("it is {}, but must hold {}", shape_text(stack.shape()), count_of(count, "expert"));
  Tensor expert = with_gguf_codes(stack, graftfs::take(gguf_codes(stack), number));
  if (expert.quantized() == nullptr) return expert;
  // Each expert may have a scale of its own.
  Quantized own = *expert.quantized();
  for (size_t i = 1; i < own.parts.size(); ++i)
    if (Tensor& scale = own.parts[i].tensor; element_count(scale.shape()) == count)
      scale = cut(reshape(scale, {count}), 0, number, 1);
  return {expert.dtype(), expert.shape(), std::move(own)};
}

Tensor SourceWeights::undone(const std::vector<NameMap::GgufName>& targets,
                             std::vector<Tensor> parts, Dtype dtype) const {
  const Tensor first = parts.front();
  const Dtype own = gguf_codes(first).dtype();
  bool keeps_codes = true;
  for (size_t i = 0; i < parts.size(); ++i)
    keeps_codes = keeps_codes && gguf_codes(parts[i]).dtype() == own &&
                  (parts.size() == 1 || parts[i].quantized() == nullptr) &&
                  std::ranges::all_of(targets[i].transforms, [&](std::string_view word) {
                    return !is_encoded(first) || keeps_blocks(word, own, context_);
                  });
  for (Tensor& part : parts)
    part = keeps_codes ? gguf_codes(part) : cast_tensor(decode(part, dtype), dtype);
  const Tensor whole = untransformed(targets, std::move(parts), context_);
  return keeps_codes ? with_gguf_codes(first, whole) : whole;
}

Tensor SourceWeights::take(const std::string& name, size_t rank, Dtype dtype) {
  const std::vector<NameMap::GgufName> targets = targets_of(name);
  return with_context(targets.front().name, [&] {
    std::vector<Tensor> parts;
    for (const NameMap::GgufName& target : targets) {
      const Tensor& holder = tensors_.at(target.name);
      if (!is_encoded(holder) && !is_plain_float(holder.dtype()))
        fail("it is {}, which is no type of a weight", dtype_name(holder.dtype()));
      const auto expert = cut_at_expert(name);
      parts.push_back(expert ? expert_of(holder, expert->number) : holder);
      untaken_.erase(target.name);
    }
    const Tensor weight = undone(targets, std::move(parts), dtype);
    // ggml writes a matrix of one row as a vector.
    Shape shape = weight.shape();
    shape.insert(shape.begin(), rank - std::min(rank, shape.size()), 1);
    return with_gguf_codes(weight, reshape(gguf_codes(weight), shape));
  });
}

Tensors SourceWeights::converted(const Tensors& weights) const {
  Tensors result;
  ByName<std::vector<Tensor>> stacks;
  for (const auto& [name, weight] : weights) {
    const std::vector<NameMap::GgufName> targets = targets_of(name);
    if (targets.empty())
      fail("llama.cpp's {} has no place for {}", context_.gguf.architecture(), name);
    for (const NameMap::GgufName& target : targets) {
      Tensor tensor = weight;
      for (const std::string_view word : target.transforms)
        tensor = transformed(word, tensor, context_);
      const auto old = tensors_.find(target.name);
      if (old != tensors_.end()) tensor = cast_tensor(tensor, old->second.dtype());
      if (const auto expert = cut_at_expert(name)) {
        std::vector<Tensor>& experts = stacks[target.name];
        while (experts.size() < old->second.shape()[0])
          experts.push_back(graftfs::take(old->second, experts.size()));
        experts.at(expert->number) = tensor;
      } else {
        const bool has_old_size = old != tensors_.end() && element_count(tensor.shape()) ==
                                                               element_count(old->second.shape());
        result.emplace(target.name, has_old_size ? reshape(tensor, old->second.shape()) : tensor);
      }
    }
  }
  for (const auto& [name, experts] : stacks) result.emplace(name, stack(experts));
  for (const Fusion& fusion : fusions_) {
    std::vector<Tensor> parts;
    bool is_changed = false;
    for (const std::string& part : fusion.parts) {
      const auto changed = result.extract(part);
      parts.push_back(changed ? changed.mapped() : tensors_.at(part));
      is_changed |= !changed.empty();
    }
    if (is_changed) result.emplace(fusion.whole, concatenate(parts, fusion.axis));
  }
  return result;
}

}  // namespace graftfs
