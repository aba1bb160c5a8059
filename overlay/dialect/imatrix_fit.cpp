#include "overlay/dialect/imatrix_fit.h"

#include <algorithm>

#include "overlay/model/layout/experts.h"

namespace graftfs {
namespace {

std::string experts_fault(uint64_t in_file, uint64_t in_model) {
  return fmt::format("it was made for {}, and the model has {}", count_of(in_file, "expert"),
                     in_model);
}

bool is_in_mtp_head(const MatrixSet& weight) {
  const ModelLayout& layout = weight.index->layout();
  if (!weight.has_gguf_name()) return layout.is_mtp(weight.name);
  const auto block = cut_at_layer(weight.name);
  const uint64_t layers = layout.count(Setting::Layers).value_or(0);
  return block && layers > 0 && block->number >= layers;
}

// Counts the layers of each stack, by its prefix.
class LayerCounts {
 public:
  void add(std::string_view name) {
    if (const auto layer = cut_at_layer(name))
      counts_[layer->prefix] = std::max(counts_[layer->prefix], layer->number + 1);
  }

  uint64_t of(std::string_view prefix) const {
    const auto found = counts_.find(prefix);
    return found != counts_.end() ? found->second : 0;
  }

 private:
  std::map<std::string_view, uint64_t> counts_;
};

}  // namespace

std::string entry_fault(const Tensors::value_type& entry, MatrixPlace weight,
                        bool is_of_llama_cpp) {
  const Shape& shape = entry.second.shape();
  const uint64_t values = element_count(shape), columns = weight.set->columns(weight.place),
                 count = cut_at_expert(entry.first) ? 1 : weight.set->count();
  if (columns == 0 || count == 0) return "";
  // The older form does not say where one expert's values end, and nor does a head's entry.
  const bool is_flat = shape.size() == 1 || shape[0] == 1;
  const bool has_whole_rows = is_flat ? values % columns == 0 : shape[1] == columns;
  if (has_whole_rows && (values == count * columns || (values == columns && !is_of_llama_cpp)))
    return "";
  if (has_whole_rows && count > 1 && !weight.set->is_latent_part())
    return experts_fault(values / columns, count);
  return fmt::format("its entry for {:.100} has {}, and {} needs {}", entry.first,
                     count_of(is_flat || has_whole_rows ? values : shape[1], "value"),
                     weight.set->holder(weight.place)->first,
                     is_flat || has_whole_rows ? count * columns : columns);
}

ImatrixFit fit_imatrix(const MatrixIndex& entries, const MatrixIndex& model, bool is_of_llama_cpp) {
  ImatrixFit fit;
  LayerCounts in_file, in_model;
  std::map<std::string_view, std::string_view> stacks;  // From the file's prefix to the model's.
  std::vector<std::string_view> idle;
  uint64_t file_experts = 0, model_experts = 0;
  for (const auto& [key, entry] : entries.sets()) {
    const std::vector<const MatrixSet*> weights = model.find(entry);
    if (weights.empty()) {
      idle.emplace_back(entry.name);
      in_file.add(key);
      continue;
    }
    const MatrixSet& weight = *weights.front();
    ++fit.matched;
    if (entry.is_latent_part() == weight.is_latent_part() && key != kEmbeddingEntry)
      for (const auto& [place, member] : entry.members)
        if (fit.fault.empty()) fit.fault = entry_fault(*member, {&weight, place}, is_of_llama_cpp);
    if (entry.is_apart) {
      // Some experts may have seen no token.
      file_experts = std::max(file_experts, entry.count());
      model_experts = std::max(model_experts, weight.count());
    }
    const auto own = cut_at_layer(key), other = cut_at_layer(weight.name);
    if (!own || !other || is_in_mtp_head(weight)) continue;
    in_file.add(key);
    stacks.emplace(own->prefix, other->prefix);
  }
  if (fit.matched == 0)
    fit.fault = fmt::format("no entry is named after one of the model's weights; it has {:.100}",
                            idle.front());
  if (fit.fault.empty() && model_experts > 0 && file_experts != model_experts)
    fit.fault = experts_fault(file_experts, model_experts);

  for (const auto& [key, weight] : model.sets())
    if (!is_in_mtp_head(weight)) in_model.add(key);
  for (const auto& [own, other] : stacks)
    if (fit.fault.empty() && in_file.of(own) != in_model.of(other))
      fit.fault = fmt::format("it was made for {}, and the model has {}",
                              count_of(in_file.of(own), "layer"), in_model.of(other));

  // A model may lack a whole part, such as a tower, but not much of the layers that it has.
  std::erase_if(idle, [&](std::string_view name) {
    const auto layer = cut_at_layer(name);
    return !layer || !stacks.contains(layer->prefix);
  });
  if (fit.fault.empty() && 3 * idle.size() > fit.matched)
    fit.fault = fmt::format("the model has no weight for {} of its entries, such as {:.100}",
                            idle.size(), idle.front());
  return fit;
}

}  // namespace graftfs
