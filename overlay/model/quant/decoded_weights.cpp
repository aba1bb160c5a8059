#include "overlay/model/quant/decoded_weights.h"

#include <unordered_map>

#include "base/error.h"
#include "overlay/model/names.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/quant/stored_weights.h"

namespace graftfs {
namespace {

using Remembered = DecodedWeights::mapped_type;

// Returns the start of the name up to its layer's number, or "" if it has none.
std::string layer_around(std::string_view name) {
  const auto layer = cut_at_layer(name);
  return std::string(name.substr(0, layer ? name.size() - layer->rest.size() : 0));
}

std::vector<SourceSpan> spans_read_by(const Data& data) {
  Needs needs;
  data.collect(0, data.size(), needs);
  return std::move(needs.spans);
}

// Finds the decoded weight that a tensor was made of, by the bytes of the sources that both read.
class Lineage {
 public:
  explicit Lineage(const DecodedWeights& known) {
    for (const auto& [name, weight] : known) {
      const Quantized* parts = weight->stored.quantized();
      const Tensor& codes = parts != nullptr ? parts->parts.front().tensor : weight->stored;
      for (const SourceSpan& span : spans_read_by(codes.data_ref()))
        by_end_[{span.file, span.offset + span.length}] = {span.offset, weight};
    }
  }

  // Of several, this returns `likely` if that is one of them, and otherwise the first.
  Remembered find(const Tensor& tensor, const Remembered& likely) const {
    Remembered first;
    for (const SourceSpan& span : spans_read_by(tensor.data_ref())) {
      const auto found = by_end_.upper_bound({span.file, span.offset});
      if (found == by_end_.end() || found->first.first != span.file ||
          found->second.first >= span.offset + span.length)
        continue;
      if (found->second.second == likely) return likely;
      if (!first) first = found->second.second;
    }
    return first;
  }

 private:
  // From a file and the end of some codes in it, to their start and their weight.
  std::map<std::pair<const SourceFile*, uint64_t>, std::pair<uint64_t, Remembered>> by_end_;
};

}  // namespace

bool is_encoded(const Tensor& tensor) {
  return !tensor.is_absent() && (tensor.quantized() != nullptr || is_block_type(tensor.dtype()));
}

void decode_weight(Checkpoint& model, const std::string& name, const Tensor& stored, Dtype dtype) {
  DecodedWeight weight{stored, with_context(name, [&] { return decode(stored, dtype); })};
  model.tensors.insert_or_assign(name, weight.decoded);
  Remembered& known = model.decoded[name];
  if (known && known->stored == weight.stored) weight.companions = known->companions;
  known = std::make_shared<const DecodedWeight>(std::move(weight));
}

const Tensor* find_stored_form(const Checkpoint& model, std::string_view name) {
  const auto known = model.decoded.find(name);
  const auto now = model.tensors.find(name);
  if (known == model.decoded.end() || now == model.tensors.end() || !is_plain(now->second) ||
      !is_encoded(known->second->stored))
    return nullptr;
  const Tensor &decoded = known->second->decoded, &tensor = now->second;
  const bool is_same = decoded.shape() == tensor.shape() &&
                       decoded.data_ref().traits().digest == tensor.data_ref().traits().digest;
  return is_same ? &known->second->stored : nullptr;
}

DecodedWeights follow_decoded(const DecodedWeights& known, const Tensors& before,
                              const Tensors& after) {
  const auto known_as = [&](const std::string& name) {
    const auto found = known.find(name);
    return found != known.end() ? found->second : nullptr;
  };
  std::unordered_map<const Data*, Remembered> by_data;
  for (const auto& [name, tensor] : before)
    if (is_plain(tensor)) by_data.emplace(&tensor.data_ref(), known_as(name));

  std::optional<Lineage> lineage;
  DecodedWeights result;
  for (const auto& [name, tensor] : after) {
    Remembered weight = known_as(name);
    if (!is_plain(tensor) || !is_plain_float(tensor.dtype())) {
      if (weight && weight->stored == tensor) result.emplace_hint(result.end(), name, weight);
      continue;
    }
    if (const auto moved = by_data.find(&tensor.data_ref()); moved != by_data.end()) {
      weight = moved->second;
    } else {
      if (!lineage) lineage.emplace(known);
      // A weight that was zeroed or replaced has only its name to go by.
      if (Remembered parent = lineage->find(tensor, weight)) weight = std::move(parent);
    }
    if (weight) result.emplace_hint(result.end(), name, std::move(weight));
  }
  return result;
}

size_t set_aside_leftover_scales(Checkpoint& model) {
  const Tensors before = model.tensors;
  const size_t count = drop_leftover_scales(model.tensors);
  for (const auto& [name, tensor] : before) {
    if (model.tensors.contains(name)) continue;
    // It goes with any tensor of its own layer, whatever number that gets.
    const std::string layer = layer_around(name);
    const auto host = model.tensors.lower_bound(layer.empty() ? "" : layer + ".");
    if (host == model.tensors.end() || !is_plain(host->second)) continue;
    auto& known = model.decoded[host->first];
    DecodedWeight weight = known ? *known : DecodedWeight{host->second, host->second};
    const bool is_beside = layer == layer_around(host->first);
    weight.companions.push_back({is_beside ? name.substr(layer.size()) : name, tensor});
    known = std::make_shared<const DecodedWeight>(std::move(weight));
  }
  return count;
}

void restore_companions(Tensors& tensors, std::string_view name, const DecodedWeight& known) {
  for (const auto& [own, tensor] : known.companions)
    tensors.emplace(own.starts_with('.') ? layer_around(name) + own : own, tensor);
}

}  // namespace graftfs
