#include <algorithm>
#include <deque>
#include <unordered_set>
#include <utility>

#include "base/text.h"
#include "codec/arithmetic.h"
#include "overlay/model/merge/partner.h"
#include "overlay/recipe/selection.h"
#include "overlay/steps/step.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/job.h"

namespace graftfs {
namespace {

constexpr size_t kMaxBlendSources = 64;

struct BlendSource : Partner {
  BlendSource(const Node& source, Checkpoint loaded, float share)
      : Partner(source.text(), std::move(loaded)), place(source.place()), weight(share) {}

  std::string place;
  float weight;
  std::unordered_set<const Tensor*> used;
};

const Tensor& blend_partner(BlendSource& source, const std::string& name, const Tensor& own) {
  const Tensor* found = source.find(name);
  if (found == nullptr)
    fail("{} has no such tensor; leave it out of `tensors`, or rename it in a view", source.label);
  source.used.insert(found);
  const Tensor& partner = *found;
  if (partner.quantized() != nullptr)
    fail("it is quantized in {}; `dequantize` that in a view, and blend with view:NAME",
         source.label);
  with_context("in " + source.label, [&] { float_data(partner); });
  if (partner.shape() != own.shape())
    fail("its shape is {} here and {} in {}; resize one, or leave it out of `tensors`",
         shape_text(own.shape()), shape_text(partner.shape()), source.label);
  return partner;
}

Tensor blend_tensor(const std::string& name, const Tensor& own, float own_weight,
                    std::deque<BlendSource>& sources) {
  JobSpec spec{.label = "blend", .definition = "1", .units = element_count(own.shape())};
  std::vector<WeightedTerm> terms;
  const auto add_term = [&](const Tensor& tensor, float weight) {
    spec.inputs.push_back({float_data(tensor), dtype_width(tensor.dtype())});
    spec.definition += fmt::format(" {} {:a}", dtype_name(tensor.dtype()), weight);
    terms.push_back({tensor.dtype(), {}, weight});
  };
  add_term(own, own_weight);
  for (BlendSource& source : sources) add_term(blend_partner(source, name, own), source.weight);
  if (spec.units == 0) return own;

  spec.outputs = {{own.data()->size(), dtype_width(own.dtype())}};
  spec.kernel = [terms, dtype = own.dtype()](const Pass& pass) {
    std::vector<WeightedTerm> filled = terms;
    for (size_t i = 0; i < filled.size(); ++i) filled[i].values = pass.in[i];
    return weighted_sum(filled, dtype, pass.out[0]);
  };
  return {own.dtype(), own.shape(), make_job(std::move(spec))[0]};
}

void report_unblended(const BlendSource& source, const Checkpoint& model, const ModelLayout& layout,
                      const std::vector<Pattern>& wanted, Diagnostics& diagnostics) {
  std::vector<std::string_view> extra;
  for (const auto& [name, tensor] : source.model.tensors)
    if (!source.used.contains(&tensor) && !model.tensors.contains(name) &&
        matches_any(wanted, name) && !source.ties(name))
      extra.push_back(name);
  if (!extra.empty())
    diagnostics
        .report(code::kUnmergedWeights,
                "{} has {} that this model lacks, such as {}; they are left out", source.label,
                count_of(extra.size(), "tensor"), extra[0])
        .at(source.place);
  // A blend of some tensors is not meant to take in the rest of the model.
  if (std::ranges::count(wanted, "*", &Pattern::text) == 0) return;
  source.report_other_weights(model, source.place, diagnostics);
  source.compare_config(layout, "this model", source.place, diagnostics);
  if (source.has_other_type(layout))
    diagnostics
        .report(code::kConfigsDiffer, "{} has another model_type than this model", source.label)
        .at(source.place);
}

Checkpoint apply_blend(Checkpoint model, const Node& arguments, StepContext& context) {
  const Node& with = arguments.at("with");
  if (with.entries().empty() || with.entries().size() > kMaxBlendSources)
    with.refuse("`with` takes from 1 to {} sources, each with its weight", kMaxBlendSources);
  const Node& patterns = arguments.at("tensors");
  const std::vector<Pattern> wanted = patterns_of(patterns);
  const LoadRequest request = wanting(patterns);

  std::deque<BlendSource> sources;
  double rest = 0;
  for (const auto& [source, weight] : with.entries()) {
    sources.emplace_back(source, context.load(source, request), to_f32(weight.number(), weight));
    rest += weight.number();
  }
  const auto needs_own = [&](const std::string& name) {
    return matches_any(wanted, name) && std::ranges::any_of(sources, [&](const Partner& source) {
             return source.find(name) != nullptr && !source.ties(name);
           });
  };
  const ModelLayout layout(model);
  const MergedTies tied(model, layout, needs_own);
  const std::vector<std::string> names = select_tensors(model.tensors, patterns, context);
  const Node* self = arguments.find("self");
  const float own_weight = to_f32(self != nullptr ? self->number() : 1 - rest, arguments);
  context.report(code::kStepNote, "the model so far has the weight {}", own_weight);

  for (const std::string& name : names) {
    Tensor& tensor = model.tensors.at(name);
    with_context(name, [&] {
      if (holds_whole_numbers(tensor.dtype()))
        context.leave_alone(name, "not floating point");
      else
        tensor = blend_tensor(name, tensor, own_weight, sources);
    });
  }
  // PyTorch files store a tied head too, so a stored head is checked like an added one.
  const auto is_apart = [&](const std::string& name) {
    return (tied.was_added(name) || layout.is_output_head(name)) && needs_own(name);
  };
  tied.settle(
      model,
      [&](const Ties::Group& group) {
        return group.size() < 2 || std::ranges::none_of(group, is_apart);
      },
      context);
  for (const BlendSource& source : sources)
    report_unblended(source, model, layout, wanted, context);
  return model;
}

}  // namespace

Step blend_step() {
  return {
      "blend",
      "Takes a weighted sum of models",
      "{with: {./other: 0.5}}",
      Step::Form::Keys,
      {{"with", Takes::Weights, kRequired, "the other models, each with its weight"},
       {"self", Takes::Number, kOptional, "the weight of this model, if not 1 minus the others"},
       {"tensors", Takes::Patterns, "*", "the tensors to blend"}},
      apply_blend};
}

}  // namespace graftfs
