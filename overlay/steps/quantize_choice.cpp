#include "overlay/steps/quantize_choice.h"

#include <algorithm>
#include <map>
#include <set>

#include "overlay/model/quant/changes.h"
#include "overlay/model/quant/experts.h"
#include "overlay/model/quant/roles.h"
#include "overlay/steps/selection.h"

namespace graftfs {
namespace {

// GPT-2 and its kin store [in, out]; models that only share the names store [out, in].
bool stores_transposed_layers(const Tensors& tensors) {
  return std::ranges::any_of(tensors, [](const auto& entry) {
    const auto& [name, tensor] = entry;
    return (name.ends_with(".c_attn.weight") || name.ends_with(".c_fc.weight")) &&
           !tensor.is_absent() && is_matrix(name, tensor) && tensor.shape()[1] > tensor.shape()[0];
  });
}

class WeightChoice {
 public:
  WeightChoice(const Checkpoint& model, const Scheme::Facts& scheme, StepContext& context)
      : tensors_(model.tensors),
        scheme_(scheme),
        context_(context),
        for_mlx_(scheme.family == SchemeFamily::Mlx),
        transposed_layers_(stores_transposed_layers(model.tensors)) {
    const Json config = model.read_json();
    const auto setting = [&](std::string_view key) {
      const Json* value = find_setting(config, key);
      return value != nullptr ? *value : Json();
    };
    layer_count_ = count_in(setting("num_hidden_layers"));
    hidden_size_ = count_in(setting("hidden_size"));
    tied_ = setting("tie_word_embeddings") == true;
  }

  std::vector<std::string> choose(const Node* named, const Node* skip) {
    if (skip != nullptr) find_skipped(*skip);
    if (named != nullptr)
      choose_named(*named);
    else
      choose_by_default();
    if (!for_mlx_) keep_fused_layers_whole(named != nullptr);
    std::vector<std::string> names;
    names.reserve(chosen_.size());
    for (const Entry* entry : chosen_) {
      refuse_transposed(entry->first, entry->second);
      names.push_back(entry->first);
    }
    return names;
  }

 private:
  using Entry = Tensors::value_type;

  void find_skipped(const Node& skip) {
    std::vector<std::string> names;
    names.reserve(tensors_.size());
    for (const auto& entry : tensors_) names.push_back(entry.first);
    const std::vector<std::string> kept = skip_tensors(names, tensors_, skip, context_);
    std::ranges::set_difference(names, kept, std::inserter(skipped_, skipped_.end()));
  }

  // Why no recipe can have this tensor quantized, or "".
  std::string_view unfit_reason(const std::string& name, const Tensor& tensor) const {
    const bool stacked = is_stacked_experts(name, tensor);
    if (!stacked && !is_matrix(name, tensor)) {
      if (is_norm(name)) return "a norm";
      if (tensor.shape().size() < 2) return "not a matrix";
      return name.ends_with(".weight") ? "a convolution" : "not named `.weight`";
    }
    if (!is_plain_float(tensor.dtype())) return "not BF16, F16 or F32";
    if (element_count(tensor.shape()) == 0) return "empty";
    if (stacked && !has_expert_projections(name) && !(for_mlx_ && name.ends_with(".weight")))
      return "stacked in a layout that the scheme's loaders do not read";
    if (tied_ && leaf_of(module_of(name)) == "lm_head") return "tied to the embedding";
    if (tied_ && !for_mlx_ && is_input_embedding(name)) return "tied to the output head";
    return {};
  }

  // Why the default choice passes over a tensor that could be quantized, or "".
  std::string_view spared_reason(const std::string& name) const {
    if (is_norm(name)) return "a norm";
    if (for_mlx_) {
      // MLX has no quantized form of the routers that carry this bias.
      const bool biased = is_router(name) && tensors_.contains(std::string(module_of(name)) +
                                                               ".e_score_correction_bias");
      return biased ? "a router" : "";
    }
    if (is_embedding(name)) return "an embedding";
    if (is_head(name)) return "an output head";
    return is_router(name) ? "a router" : "";
  }

  bool groups_divide(const Tensor& tensor) const {
    return tensor.shape().back() % scheme_.group_size == 0;
  }

  void choose_by_default() {
    for (const Entry& entry : tensors_) {
      const auto& [name, tensor] = entry;
      std::string_view reason;
      if (skipped_.contains(name))
        reason = "skipped";
      else if (!tower_of(name).empty())
        reason = "in a vision or audio tower";
      else if (is_mtp(name, layer_count_))
        reason = "in an MTP head";
      else if (format_of(tensor) != nullptr)
        reason = "already quantized";
      else if (reason = unfit_reason(name, tensor); reason.empty())
        reason = spared_reason(name);

      if (!reason.empty()) {
        if (!name.ends_with("bias")) context_.leave_alone(name, std::string(reason));
        continue;
      }
      refuse_transposed_experts(name, tensor);
      if (groups_divide(tensor))
        chosen_.push_back(&entry);
      else
        context_.leave_alone(name, fmt::format("groups of {} do not divide its {} columns",
                                               scheme_.group_size, tensor.shape().back()));
    }
  }

  // A pattern such as `layers.0.*` may also match norms and biases, but not only those.
  void choose_named(const Node& patterns) {
    std::set<size_t> useful;
    std::map<size_t, std::string> complaints;
    for (const Match& match : match_tensors(tensors_, patterns, context_)) {
      const Entry& entry = *tensors_.find(match.name);
      const auto& [name, tensor] = entry;
      if (skipped_.contains(name)) {
        context_.leave_alone(name, "skipped");
        useful.insert(match.pattern);
        continue;
      }
      if (format_of(tensor) != nullptr)
        fail("{} is already quantized; `dequantize` it first, or `skip` it", name);
      if (const std::string_view reason = unfit_reason(name, tensor); !reason.empty()) {
        context_.leave_alone(name, std::string(reason));
        complaints.try_emplace(match.pattern, fmt::format("{} is {}", name, reason));
        continue;
      }
      refuse_transposed_experts(name, tensor);
      if (!groups_divide(tensor))
        fail(
            "groups of {} do not divide the {} columns of {}; `skip` it, or choose another "
            "scheme or group_size",
            scheme_.group_size, tensor.shape().back(), name);
      chosen_.push_back(&entry);
      useful.insert(match.pattern);
    }
    for (const auto& [pattern, complaint] : complaints)
      if (!useful.contains(pattern))
        fail("{}, so {} cannot take it; leave it out of `tensors`", complaint, scheme_.name);
  }

  // Whether a weight that an earlier step or a source quantized can be fused with new ones.
  bool can_join(const QuantFormat& format) const {
    return format.name == scheme_.name && !scheme_.needs_shared_magnitude &&
           (scheme_.group_size == 1 || format.encoding.group_size == scheme_.group_size);
  }

  // A member of each fused layer that will not end up in this scheme.
  std::map<std::string, const Entry*> find_outsiders() const {
    std::map<std::string, const Entry*> outsiders;
    auto next = chosen_.begin();
    for (const Entry& entry : tensors_) {
      if (next != chosen_.end() && *next == &entry) {
        ++next;
        continue;
      }
      const QuantFormat* format = format_of(entry.second);
      if (entry.second.is_absent() || (format != nullptr && can_join(*format))) continue;
      if (auto layer = fused_layer_of(entry.first, entry.second))
        outsiders.try_emplace(std::move(*layer), &entry);
    }
    return outsiders;
  }

  void keep_fused_layers_whole(bool named) {
    const auto outsiders = find_outsiders();
    if (outsiders.empty()) return;
    std::erase_if(chosen_, [&](const Entry* entry) {
      const auto layer = fused_layer_of(entry->first, entry->second);
      const auto found = layer ? outsiders.find(*layer) : outsiders.end();
      if (found == outsiders.end()) return false;
      const auto& [partner, tensor] = *found->second;
      if (const QuantFormat* format = format_of(tensor))
        fail(
            "servers fuse {} with {}, which is already {}; `dequantize` that, and quantize both "
            "in one step",
            entry->first, partner, format->name);
      if (named)
        fail("servers fuse {} with {}, so they need one scheme; quantize both or neither",
             entry->first, partner);
      context_.leave_alone(entry->first, "fused with a weight that is left alone");
      return true;
    });
  }

  void refuse_transposed(const std::string& name, const Tensor& tensor) const {
    const std::string_view leaf = leaf_of(module_of(name));
    if (transposed_layers_ && (leaf.starts_with("c_") || leaf == "q_attn"))
      fail(
          "{} {} is stored transposed, as [in, out], and loaders would misread it once "
          "quantized; `skip` these weights",
          name, shape_text(tensor.shape()));
  }

  // Some models stack their experts as [E, in, out]. The shapes of the pair tell; a lone stack
  // is judged by where the hidden size stands.
  void refuse_transposed_experts(const std::string& name, const Tensor& tensor) const {
    const std::string_view module = module_of(name), leaf = leaf_of(module);
    const bool down = leaf == "down_proj";
    if (tensor.shape().size() != 3 || (!down && leaf != "gate_up_proj")) return;
    const Shape& shape = tensor.shape();
    bool transposed = shape[down ? 2 : 1] == hidden_size_ && shape[1] != shape[2];
    const auto partner =
        tensors_.find(fmt::format("{}.{}{}", parent_of(module), down ? "gate_up_proj" : "down_proj",
                                  name.substr(module.size())));
    if (partner != tensors_.end() && !partner->second.is_absent() &&
        partner->second.shape().size() == 3) {
      const Shape& gate_up = down ? partner->second.shape() : shape;
      const Shape& output = down ? shape : partner->second.shape();
      transposed = gate_up[1] == output[2] && gate_up[2] == 2 * output[1];
    }
    if (transposed)
      fail(
          "{} {} is stored transposed, as [experts, in, out], and loaders would misread it once "
          "quantized; `skip` it, or `permute` and `split` it into the layout your loader reads",
          name, shape_text(shape));
  }

  const Tensors& tensors_;
  const Scheme::Facts& scheme_;
  StepContext& context_;
  bool for_mlx_, transposed_layers_, tied_ = false;
  uint64_t layer_count_ = 0, hidden_size_ = 0;
  std::set<std::string> skipped_;
  std::vector<const Entry*> chosen_;  // In name order.
};

}  // namespace

std::vector<std::string> choose_weights(const Checkpoint& model, const Scheme::Facts& scheme,
                                        const Node& arguments, StepContext& context) {
  return WeightChoice(model, scheme, context)
      .choose(arguments.find("tensors"), arguments.find("skip"));
}

}  // namespace graftfs
