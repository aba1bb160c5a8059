// `repack` for the dialects of transformers and MLX.

#include <algorithm>
#include <deque>
#include <numeric>
#include <set>

#include "overlay/dialect/repack.h"
#include "overlay/dialect/transformers.h"
#include "overlay/model/layout/checks.h"
#include "overlay/model/layout/experts.h"
#include "overlay/model/layout/ties.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/model/quant/loader_limits.h"
#include "overlay/model/quant/repack_weight.h"
#include "overlay/recipe/keys.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// ModelOpt stores the scales of a KV cache with the projections, and compressed-tensors with the
// attention around them. Returns whether there are any.
bool place_cache_scales(Tensors& tensors) {
  bool found = false;
  for (const std::string& name : names_in(tensors)) {
    if (!is_one_of(leaf_of(name), {"k_scale", "v_scale"})) continue;
    found = true;
    const std::string module(parent_of(name));
    const Tensor scale = tensors.extract(name).mapped();
    add_tensor(tensors,
               tensors.contains(module + ".weight")
                   ? fmt::format("{}.{}", parent_of(module), leaf_of(name))
                   : name,
               scale.shape().empty() ? reshape(scale, {1}) : scale);
  }
  return found;
}

// The check of a finished MLX model allows other names, so it would miss these.
void check_before_mlx(const Checkpoint& model, Diagnostics& diagnostics) {
  if (model.dialect == &mlx_dialect()) return;
  // Only GPTQ's own loaders take the bias that it may give every layer.
  Checkpoint undeclared = model;
  erase_declaration(undeclared);
  Diagnostics found;
  check_whole_model(undeclared, ModelLayout(undeclared), false, found);
  std::erase_if(found.all, [](const Diagnostic& each) {
    return !each.loaders.empty() || each.code == code::kWeightShape;
  });
  diagnostics.add(found);
}

class ModelRepacker {
 public:
  ModelRepacker(Checkpoint& model, const ModelLayout& layout, SchemeFamily family, bool exact,
                bool has_cache_scales)
      : tensors_(model.tensors),
        layout_(layout),
        ties_(tensors_, layout),
        family_(family),
        for_mlx_(family == SchemeFamily::Mlx),
        for_transformers_(!for_mlx_ &&
                          layout.loader().value_or(Loader::Transformers) == Loader::Transformers),
        encodes_sentences_(!for_mlx_ && is_for_sentence_transformers(model)),
        packer_(family, exact, has_cache_scales),
        account_(family, exact) {}

  // Returns the weights that are still quantized, in name order.
  Names run(Diagnostics& diagnostics) {
    std::map<std::string, std::vector<Weight*>> fused;
    for (const auto& entry : tensors_) {
      if (entry.second.is_absent()) continue;
      Weight& weight = weights_.emplace_back(Weight{&entry});
      if (is_encoded(entry.second)) with_context(entry.first, [&] { move(weight); });
      if (auto layer = layer_of(entry.first, entry.second)) fused[*layer].push_back(&weight);
    }
    if (for_transformers_ && !can_keep_zero_points()) fold_zero_points(diagnostics);
    for (const auto& [layer, members] : fused) make_alike(members);

    Names chosen;
    for (const Weight& weight : weights_) {
      const std::string& name = weight.entry->first;
      Tensor& tensor = tensors_.at(name);
      if (weight.moved) {
        account_.add_moved(tensor, weight.rows ? &*weight.rows : nullptr, *weight.moved,
                           find_input_scale(*weight.moved) != nullptr);
        tensor = *weight.moved;
        chosen.push_back(name);
      } else if (weight.cause) {
        tensor = with_context(
            name, [&] { return account_.add_decoded(layout_, name, tensor, *weight.cause); });
      }
    }
    account_.close(diagnostics);
    note_cast_scales(diagnostics);
    return chosen;
  }

 private:
  struct Weight {
    const Tensors::value_type* entry;
    std::optional<CodeRows> rows = {};
    std::optional<Tensor> moved = {};
    std::optional<NoCounterpart> cause = {};  // Why a quantized one is to be decoded.
  };

  // F16 in the config would keep them, but many models that were trained in BF16 overflow in it.
  void note_cast_scales(Diagnostics& diagnostics) const {
    const auto has_f16_scales = [](const Weight& weight) {
      return weight.moved && weight.moved->dtype() == Dtype::F16;
    };
    if (!for_mlx_ && layout_.value(Setting::Dtype) == config_dtype_name(Dtype::BF16) &&
        std::ranges::any_of(weights_, has_f16_scales))
      diagnostics.report(code::kStepNote,
                         "the scales are F16, and a loader rounds them if it runs the model in the "
                         "config's BF16; it keeps them in F16 or F32");
  }

  bool is_stacked_by_transformers(std::string_view name) const {
    return for_transformers_ && layout_.has(Trait::StacksExperts) && is_routed_expert(name) &&
           !layout_.is_mtp(name);
  }

  // Names the weights that a loader reads with one scheme.
  std::optional<std::string> layer_of(const std::string& name, const Tensor& tensor) const {
    if (for_mlx_) {
      const auto expert = cut_at_expert(name);
      if (!expert) return std::nullopt;
      return std::string(expert->prefix).append(expert->rest);
    }
    auto layer = layout_.names().fused_layer(name, tensor);
    return layer && is_stacked_by_transformers(name) ? std::string(kExpertsWord) : layer;
  }

  // Returns why the format's loaders take no quantized weight under that name, or "".
  std::string_view plain_only_cause(const std::string& name, const Tensor& tensor) const {
    if (is_stacked_experts(layout_, name, tensor)) {
      const QuantFormat* format = format_of(tensor);
      if (is_transposed_stack(tensors_, layout_, name) != (format != nullptr && format->transposed))
        return "its groups run along its outputs";
      if (!can_lay_out(layout_, name, family_)) return "loaders read such a stack only plain";
    } else if (!is_matrix(name, tensor) || layout_.is(name, Mark::Transposed)) {
      return "loaders read a weight of this layout only plain";
    }
    if (ties_.are_on() && ties_.group_of(name) != nullptr &&
        (!for_mlx_ || layout_.is_output_head(name)))
      return "loaders read a tied weight only plain";
    if (for_mlx_ && layout_.is(name, Mark::LatentUp) && !layout_.has(Trait::MlxKeepsLatent))
      return "mlx-lm would quantize it again as it loads";
    if (encodes_sentences_ && layout_.is(name, Mark::Converted))
      return "sentence-transformers reads it only plain";
    const bool is_linear = (!for_mlx_ && layout_.is_head(name)) ||
                           reason_to_stay_plain(tensors_, layout_, name, family_).empty();
    return is_linear ? "" : "loaders read a weight of this kind only plain";
  }

  void move(Weight& weight) {
    const auto& [name, tensor] = *weight.entry;
    try {
      if (const std::string_view cause = plain_only_cause(name, tensor); !cause.empty())
        throw NoCounterpart(std::string(cause));
      weight.rows = rows_of(tensor);
      const Tensor moved = packer_.pack(*weight.rows);
      for (const LoaderLimit& limit : loader_limits())
        if (limit.is_avoided(layout_) && limit.is_hit(layout_, name, moved) &&
            (limit.remedy != LoaderLimit::Remedy::SkipIfFew || layout_.loader()))
          throw NoCounterpart(fmt::format("for {}, {}", loaders_text(limit.loaders), limit.cause));
      weight.moved = moved;
    } catch (const NoCounterpart& cause) {
      weight.cause = cause;
    }
  }

  // transformers reads zero points only if it decodes the weights as it loads them. That needs one
  // scheme for all, and even then it leaves out those of experts.
  bool can_keep_zero_points() const {
    std::set<std::string_view> keys;
    for (const Weight& weight : weights_) {
      if (!weight.moved) continue;
      const std::string& name = weight.entry->first;
      if (is_stacked_by_transformers(name) || layout_.is(name, Mark::Converted)) return false;
      keys.insert(format_of(*weight.moved)->settings->key);
    }
    return keys.size() <= 1;
  }

  void fold_zero_points(Diagnostics& diagnostics) {
    uint64_t count = 0;
    for (Weight& weight : weights_) {
      if (!weight.moved || !weight.rows || !weight.rows->has_zero_points()) continue;
      repack_as(weight, even_group_size(*weight.rows), true);
      ++count;
    }
    if (count > 0)
      diagnostics.report(code::kStepNote,
                         "{} got 8 bits, since transformers would not read the zero points of this "
                         "model; with `--for vllm` they keep their size",
                         count_of(count, "weight"));
  }

  static bool are_alike(const std::vector<Weight*>& members) {
    return std::ranges::all_of(members, [&](const Weight* weight) {
      const auto &own = weight->moved, &first = members.front()->moved;
      return own && first && format_of(*own)->settings->key == format_of(*first)->settings->key;
    });
  }

  // Gives integers one group size and, if that is not enough, 8 bits. Failing that, all are
  // decoded.
  void make_alike(const std::vector<Weight*>& members) {
    if (are_alike(members)) return;
    uint64_t group_size = 0;
    bool are_integers = true;
    for (const Weight* weight : members) {
      are_integers &= weight->moved && weight->rows && weight->rows->has_integers();
      if (weight->rows) group_size = std::gcd(group_size, even_group_size(*weight->rows));
    }
    for (const bool widens : {false, true}) {
      if (!are_integers) break;
      for (Weight* weight : members) repack_as(*weight, group_size, widens);
      if (are_alike(members)) return;
    }
    for (Weight* weight : members) {
      if (weight->moved) weight->cause.emplace(std::string(kFusedWithDecoded));
      weight->moved.reset();
    }
  }

  void repack_as(Weight& weight, uint64_t group_size, bool widens) try {
    if (!weight.rows) return;
    weight.rows = regrouped(*weight.rows, group_size);
    if (widens) weight.rows = widened(*weight.rows, 8);
    weight.moved = packer_.pack(*weight.rows);
  } catch (const NoCounterpart& cause) {
    weight.moved.reset();
    weight.cause = cause;
  }

  Tensors& tensors_;
  const ModelLayout& layout_;
  const Ties ties_;
  SchemeFamily family_;
  bool for_mlx_, for_transformers_, encodes_sentences_;
  WeightPacker packer_;
  RepackAccount account_;
  std::deque<Weight> weights_;
};

}  // namespace

Checkpoint TransformersDialect::repack(Checkpoint model, const Node& arguments,
                                       StepContext& context) const {
  if (const Node* pre = arguments.find("pre")) pre->refuse("`pre` goes only with GGUF");
  const SchemeFamily family =
      this == &mlx_dialect() ? SchemeFamily::Mlx : SchemeFamily::CompressedTensors;
  if (!restore_for_repack(model, context)) return model;
  const auto is_settled = [&](const auto& entry) {
    return !is_encoded(entry.second) || scheme_family_of(entry.second) == family;
  };
  if (model.dialect == this && std::ranges::all_of(model.tensors, is_settled)) {
    context.report(code::kStepNote, "the weights have that format already");
    return model;
  }
  model = take_over(std::move(model), context);
  if (family == SchemeFamily::Mlx) drop_cache_scales(model.tensors, context);
  const bool has_cache_scales = place_cache_scales(model.tensors);

  const ModelLayout layout(model);
  if (family == SchemeFamily::Mlx) check_before_mlx(model, context);
  Names names =
      ModelRepacker(model, layout, family, arguments.at("exact").boolean(), has_cache_scales)
          .run(context);
  if (names.empty()) return model;
  layout.report_guess("loaders keep the names of its modules, and that a tied head is lm_head",
                      context);
  // mlx-lm wants its own layout of plain stacks too.
  for (const auto& [name, tensor] : model.tensors)
    if (family == SchemeFamily::Mlx && is_plain(tensor) &&
        is_stacked_experts(layout, name, tensor) && can_lay_out(layout, name, family))
      names.push_back(name);
  std::ranges::sort(names);
  MovedExperts experts = lay_out_experts(model.tensors, layout, std::move(names), family, context);
  convert(model, layout, experts, false, context);
  return model;
}

}  // namespace graftfs
