#include "overlay/dialect/mixed_forms.h"

#include <algorithm>

#include "overlay/dialect/dialect.h"
#include "overlay/dialect/from_mlx.h"
#include "overlay/model/quant/format.h"

namespace graftfs {
namespace {

constexpr std::string_view kTurnItBack =
    "turn the MLX model back first, with a `base` or in a view that is `for: transformers`";

bool is_in_mlx_form(const Checkpoint& model) {
  return model.dialect == &mlx_dialect() && has_mlx_values(model) != false;
}

Names altered_by(const MlxRules& rules, const Tensors& tensors) {
  Names names;
  for (const auto& [name, tensor] : tensors)
    if (rules.find(name) != nullptr || rules.with_usual_prefix(name) != name) names.push_back(name);
  return names;
}

}  // namespace

void CombinedForms::meet(const Checkpoint& model, const LoadRequest& request) {
  if (request.kind == LoadRequest::Kind::Adapter && rules_) return meet_adapter(model);
  if (request.kind != LoadRequest::Kind::Model) return;
  if (!rules_) {
    rules_.emplace(ModelLayout(model));
    is_mlx_ = is_in_mlx_form(model);
    if (is_mlx_) altered_ = altered_by(*rules_, model.tensors);
  }
  if (is_in_mlx_form(model) == is_mlx_) return;
  for (const std::string& name :
       is_mlx_ ? altered_ : altered_by(MlxRules(ModelLayout(model)), model.tensors))
    if (!request.wanted || request.wanted(name) || request.wanted(rules_->with_usual_prefix(name)))
      fail("one model is in MLX's form and another is not, and they differ in {:.200}; {}", name,
           kTurnItBack);
}

// Other names and shapes show when the adapter is fitted, so only values matter here.
void CombinedForms::meet_adapter(const Checkpoint& adapter) const {
  const bool is_of_mlx = std::ranges::any_of(
      adapter.tensors, [](const auto& entry) { return entry.first.ends_with(".lora_a"); });
  if (is_of_mlx == is_mlx_) return;
  for (const auto& [name, tensor] : adapter.tensors) {
    const size_t factor = name.find(".lora_");
    const MlxRule* rule =
        rules_->find(factor == name.npos ? name : name.substr(0, factor) + ".weight");
    // The merge turns factors to fit.
    if (rule != nullptr && rule->changes_values() && rule->words.front() != "turn")
      fail(
          "MLX's form has other values for {:.200} than transformers', and the adapter was trained "
          "on the form that this model does not have; {}",
          name, is_mlx_ ? kTurnItBack : "merge it into the MLX model");
  }
}

void check_grafted_form(Checkpoint& model, const Checkpoint& donor, const Tensors& grafted) {
  const std::optional<bool> donor_is_mlx = has_mlx_values(donor);
  if (!donor_is_mlx || has_mlx_values(model) != !*donor_is_mlx) return;
  const ModelLayout layout(model);
  const MlxRules rules(layout);
  if (std::ranges::none_of(rules.all(), &MlxRule::changes_values)) return;
  bool has_warned = false;
  for (const auto& [name, tensor] : grafted) {
    const MlxRule* rule = rules.find(name);
    if (rule == nullptr || rule->sources.front() != rule->target || tensor.is_absent() ||
        (is_plain(tensor) && tensor.data()->traits().computed))
      continue;
    // An MTP head only drafts, so a wrong one changes no answer.
    const bool is_draft = layout.is_mtp(name);
    if (is_draft && std::exchange(has_warned, true)) continue;
    model.deferred.push_back(
        {tensor,
         {is_draft ? code::kNormConvention : code::kBrokenResult,
          rule->words.front() == "less_one"
              ? fmt::format(
                    "MLX stores this family's norms as 1 + w and the Hub as w, but {} comes "
                    "from a donor of the other kind; `add` {} to the grafted norms",
                    name, *donor_is_mlx ? -1 : 1)
              : fmt::format("MLX has its own form of {}, which comes from a donor of the other "
                            "kind; {}",
                            name, kTurnItBack)}});
  }
}

}  // namespace graftfs
