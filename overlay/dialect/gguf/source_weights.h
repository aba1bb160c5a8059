#pragma once

#include <set>

#include "overlay/dialect/gguf/conversion.h"
#include "overlay/model/layout/inventory.h"

namespace graftfs {

// The tensors of a GGUF model as those of transformers that they were converted from. It follows
// the table of the conversion backwards, and every `name` here is one of transformers.
class SourceWeights {
 public:
  struct Implied {
    std::string name;
    const ImpliedTensor* tensor;  // Null for what only an MTP head has.
    std::optional<bool> is_needed;
  };

  // `layout` describes the model for transformers. It keeps both references.
  SourceWeights(Tensors tensors, const GgufModel& gguf, const ModelLayout& layout);

  // Lists each name that the family's language model may have, in the form that is usually saved.
  std::vector<Implied> implied() const;

  // Returns the GGUF's names for it. The result is empty unless the GGUF has them all.
  Names holders(const std::string& name) const;

  // Returns the name of a holder that is quantized, with its tensor.
  std::optional<NamedTensor> find_encoded(const std::string& name) const;

  // Returns the weight with at least `rank` axes. A quantized one stays so if only its rows or
  // whole blocks move, and is otherwise decoded to `dtype`.
  Tensor take(const std::string& name, size_t rank, Dtype dtype);

  // The GGUF's tensors that nothing has been taken from.
  const std::set<std::string>& untaken() const { return untaken_; }

  // Returns the tensors of the GGUF that these new weights change or add.
  Tensors converted(const Tensors& weights) const;

 private:
  // Newer converters may join tensors that have the same input.
  struct Fusion {
    std::string whole;
    Names parts;
    size_t axis;
  };

  std::vector<NameMap::GgufName> targets_of(const std::string& name) const;
  void unfuse(const std::string& name);
  Tensor expert_of(const Tensor& stack, uint64_t number) const;
  Tensor undone(const std::vector<NameMap::GgufName>& targets, std::vector<Tensor> parts,
                Dtype dtype) const;

  Tensors tensors_;
  const ModelLayout& layout_;
  const ModelSettings settings_;
  const TransformContext context_;
  const std::optional<Inventory> inventory_;
  std::vector<Fusion> fusions_;
  std::set<std::string> untaken_;
};

// Throws unless graftfs knows how the weights of this GGUF were converted, and can undo that.
// `cure` ends the message.
void require_known_conversion(const GgufModel& gguf, std::string_view cure);

}  // namespace graftfs
