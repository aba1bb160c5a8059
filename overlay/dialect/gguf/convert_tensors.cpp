#include <algorithm>

#include "base/error.h"
#include "overlay/dialect/gguf/companions.h"
#include "overlay/dialect/gguf/conversion.h"
#include "overlay/dialect/gguf/projector_table.h"
#include "overlay/dialect/gguf/repack.h"
#include "overlay/dialect/gguf/source_weights.h"
#include "overlay/dialect/matrices.h"
#include "overlay/model/layout/experts.h"
#include "overlay/model/layout/ties.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/model/quant/repack_weight.h"
#include "overlay/model/quant/stored_weights.h"
#include "overlay/model/sentence_model.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// Gives a model's tensors llama.cpp's names and layout.
class TensorConverter {
 public:
  TensorConverter(const ModelLayout& layout, const TransformContext& context,
                  const Rotations& rotations, BlockMover* mover, Tensors& result)
      : layout_(layout), context_(context), rotations_(rotations), mover_(mover), result_(result) {}

  void add(const std::string& name, const Tensor& tensor) {
    const auto targets = layout_.names().in_gguf(name);
    if (!targets) {
      if (!layout_.is(name, Mark::Buffer)) ++(layout_.is_mtp(name) ? of_mtp : of_towers);
      return;
    }
    if (targets->empty())
      fail("llama.cpp's {} has no place for this tensor; `strip` or `rename` it first",
           context_.gguf.architecture());
    if (const auto block = block_of(targets->front().name);
        block && layout_.is_mtp(name) && cut_at_layer(name))
      mtp_blocks = std::max(mtp_blocks, block->number + 1 - context_.gguf.layers());
    const auto expert = cut_at_expert(name);
    const bool is_rotated = rotations_.tensors.contains(name);
    if (!expert) return place(name, *targets, {prepared(tensor)}, false, is_rotated);
    Stack& stack = stacks_[targets->front().name];
    stack.source = fmt::format("{}N{}", expert->prefix, expert->rest);
    stack.targets = *targets;
    if (std::exchange(stack.is_rotated, is_rotated) != is_rotated && !stack.experts.empty())
      fail("{} gives a Hadamard rotation to only some of these experts", kRotationsFile);
    if (!stack.experts.emplace(expert->number, prepared(tensor)).second)
      fail("that expert is there twice");
  }

  void stack_experts() {
    const uint64_t count = context_.gguf.count("expert_count");
    for (const auto& [name, each] : stacks_) {
      if (each.experts.size() != count || each.experts.rbegin()->first != count - 1)
        fail("{} is there for {}, but the config has {}, numbered from 0", each.source,
             count_of(each.experts.size(), "expert"), count);
      std::vector<Tensor> parts;
      for (const auto& entry : each.experts) parts.push_back(entry.second);
      with_context(each.source, [&, &own = each] {
        place(own.source, own.targets, parts, true, own.is_rotated);
      });
    }
  }

  Names rotated;
  uint64_t mtp_blocks = 0;
  uint64_t of_towers = 0, of_mtp = 0;  // These count the tensors that are left out.

 private:
  struct Stack {
    std::string source;  // With N for the expert's number.
    std::vector<NameMap::GgufName> targets;
    std::map<uint64_t, Tensor> experts;
    bool is_rotated = false;
  };

  Tensor prepared(const Tensor& tensor) const {
    if (mover_ != nullptr && is_encoded(tensor)) return tensor;
    const QuantFormat* format = format_of(tensor);
    if (format == nullptr) return {tensor.dtype(), tensor.shape(), float_data(tensor)};
    if (format->transposed && gguf_family(layout_.model_type()).contains("keeps_mxfp4"))
      return pack_blocks(rows_of(tensor), true);
    return decode(tensor, tensor.dtype());
  }

  void place(const std::string& source, const std::vector<NameMap::GgufName>& targets,
             const std::vector<Tensor>& weights, bool is_stack, bool is_rotated) {
    for (const NameMap::GgufName& target : targets) {
      const auto arrange = [&](const std::vector<Tensor>& parts) {
        Tensor tensor = is_stack ? stack(parts) : parts.front();
        // A rotation mixes the columns, so llama.cpp reorders the input in their stead.
        for (const std::string_view word : target.transforms)
          if (!is_rotated || word != kDealtColumns) tensor = transformed(word, tensor, context_);
        return tensor;
      };
      Tensor tensor = mover_ != nullptr && std::ranges::any_of(weights, is_encoded)
                          ? mover_->move({source, weights, target, arrange}, layout_,
                                         context_.gguf.architecture(), result_)
                          : arrange(weights);
      const std::string& name = target.name;
      if (is_rotated) rotated.push_back(name);
      if (!takes_part_in_mix(name, tensor)) tensor = cast_tensor(tensor, Dtype::F32);
      add_tensor(result_, name, std::move(tensor));
    }
  }

  const ModelLayout& layout_;
  const TransformContext& context_;
  const Rotations& rotations_;
  BlockMover* mover_;
  Tensors& result_;
  std::map<std::string, Stack> stacks_;
};

// transformers unties a head that is stored with other values. One row tells.
bool is_saved_twice(const Tensor& head, const Tensor& embedding) {
  if (head.shape() != embedding.shape() || head.shape().size() != 2 || head.shape()[0] == 0 ||
      !is_plain_float(head.dtype()) || !is_plain_float(embedding.dtype()))
    return false;
  const uint64_t row = head.shape()[0] / 3;
  return values_of_small(take(head, row)) == values_of_small(take(embedding, row));
}

}  // namespace

void add_converted_tensors(const Checkpoint& source, const ModelLayout& layout,
                           const ModelSettings& settings, BlockMover* mover, Checkpoint& result,
                           Diagnostics& diagnostics) {
  GgufModel& gguf = gguf_of(result);
  Tensors& tensors = result.tensors;
  const TransformContext context{settings, gguf};
  const Rotations rotations = find_rotations(source, diagnostics);
  TensorConverter named(layout, context, rotations, mover, tensors);
  for (const auto& entry : source.tensors)
    with_context(entry.first, [&] { named.add(entry.first, entry.second); });
  named.stack_experts();
  write_rotations(result, rotations, named.rotated, diagnostics);
  const Json& family = gguf_family(layout.model_type());
  const bool is_tied = Ties(source.tensors, layout).are_on();
  // llama.cpp would take the embedding for a missing head, which an embedding model never uses.
  const bool needs_head =
      !is_tied && !source.files.contains(kSentenceModulesFile) && gguf.count(kPoolingKey) == 0;
  const std::string head(kGgufHead), embedding(kGgufEmbedding);
  for (const auto& [name, what] :
       {std::pair{embedding, "embedding"},
        {text_at(family, "final_norm"), "final norm"},
        {needs_head ? head : embedding, "output head, and does not tie it"}})
    if (!tensors.contains(name)) fail("the model has no {}", what);
  if (text_at(family, "head") == "stored") tensors.emplace(head, tensors.at(embedding));
  if (text_at(family, "head") == "tied" && is_tied && tensors.contains(head) &&
      is_saved_twice(tensors.at(head), tensors.at(embedding)))
    tensors.erase(head);
  if (named.mtp_blocks > 0) {
    gguf.set_count(kMtpBlocksKey, named.mtp_blocks);
    gguf.set_count("block_count", gguf.count("block_count") + named.mtp_blocks);
  }
  if (named.of_towers > 0)
    diagnostics.report(code::kStepNote, "left out {} of vision and audio{}",
                       count_of(named.of_towers, "tensor"),
                       projector_families().contains(layout.model_type())
                           ? "; `quantize: mmproj-f16` converts the vision tower"
                           : "");
  if (named.of_mtp > 0)
    diagnostics.report(code::kStepNote, "left out {} of MTP, which llama.cpp does not run here",
                       count_of(named.of_mtp, "tensor"));
}

}  // namespace graftfs
