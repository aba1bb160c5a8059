#include <algorithm>
#include <string>
#include <utility>
#include <vector>
#include "codec/arithmetic.h"
#include "overlay/model/layout/ties.h"
#include "overlay/recipe/keys.h"
#include "overlay/recipe/selection.h"
#include "overlay/source/file_names.h"
#include "overlay/steps/floats.h"
#include "overlay/steps/step.h"
#include "overlay/tensor/job.h"

namespace graftfs {
namespace {

// Unties `model` if it ties a wanted tensor to another, and `partner` has one of its own.
bool untie_to_match(Checkpoint& model, const Checkpoint& partner,
                    const std::vector<Pattern>& wanted) {
  const Architecture architecture(model);
  const Ties ties(model.tensors, architecture);
  const auto is_own_in_partner = [&](const std::string& name) {
    // PyTorch's files store a tied head too.
    return (!model.tensors.contains(name) || architecture.is_output_head(name)) &&
           partner.tensors.contains(name) && matches_any(wanted, name);
  };
  if (!ties.are_on() || std::ranges::none_of(ties.groups(), [&](const Ties::Group& group) {
        return group.size() > 1 && std::ranges::any_of(group, is_own_in_partner);
      }))
    return false;
  untie(model, ties, architecture);
  return true;
}

// Gives a tied partner a head of its own, and the model too if the partner is not tied.
void match_ties(Checkpoint& model, Checkpoint& partner, const std::vector<Pattern>& wanted,
                StepContext& context) {
  const Architecture architecture(partner);
  if (const Ties ties(partner.tensors, architecture); ties.are_on())
    store_tied(partner.tensors, ties);
  else if (untie_to_match(model, partner, wanted))
    context.note("untied the output head, since a partner has one of its own");
}

// Warns of the partner's tensors and weight files that a blend leaves out.
void warn_of_unblended(const Checkpoint& model, const Checkpoint& partner,
                       const std::vector<Pattern>& wanted, const Node& source,
                       StepContext& context) {
  const Architecture architecture(partner);
  const Ties ties(partner.tensors, architecture);
  std::vector<std::string_view> extra;
  for (const auto& [name, tensor] : partner.tensors)
    if (!model.tensors.contains(name) && matches_any(wanted, name) &&
        !(ties.are_on() && ties.group_of(name) != nullptr))
      extra.push_back(name);
  if (!extra.empty())
    context.advise(source,
                   fmt::format("{} has {} that this model lacks, such as {}; they are left out",
                               source.text(), count_of(extra.size(), "tensor"), extra[0]));

  // A blend of some tensors is not meant to take in the rest of the folder.
  if (std::ranges::count(wanted, "*", &Pattern::text) == 0) return;
  for (const auto& [name, file] : partner.files) {
    if (!holds_weights_of_a_part(name) || !model.files.contains(name)) continue;
    return context.advise(source, fmt::format("{} holds weights too, and is not blended; blend the "
                                              "subfolders in a view of their own",
                                              name));
  }
}

constexpr size_t kMaxBlendSources = 64;

struct BlendSource {
  std::string label;
  Tensors tensors;
  float weight;
};

const Tensor& blend_partner(const BlendSource& source, const std::string& name, const Tensor& own) {
  const auto found = source.tensors.find(name);
  if (found == source.tensors.end())
    fail("{} has no such tensor; leave it out of `tensors`, or rename it in a view", source.label);
  const Tensor& partner = found->second;
  with_context("in " + source.label, [&] { float_data(partner); });
  if (partner.shape() != own.shape())
    fail("its shape is {} here and {} in {}; resize one, or leave it out of `tensors`",
         shape_text(own.shape()), shape_text(partner.shape()), source.label);
  return partner;
}

Tensor blend_tensor(const std::string& name, const Tensor& own, float own_weight,
                    const std::vector<BlendSource>& sources) {
  JobSpec spec{.label = "blend", .definition = "1", .units = element_count(own.shape())};
  std::vector<WeightedTerm> terms;
  const auto add_term = [&](const Tensor& tensor, float weight) {
    spec.inputs.push_back({float_data(tensor), dtype_width(tensor.dtype())});
    spec.definition += fmt::format(" {} {:a}", dtype_name(tensor.dtype()), weight);
    terms.push_back({tensor.dtype(), {}, weight});
  };
  add_term(own, own_weight);
  for (const BlendSource& source : sources)
    add_term(blend_partner(source, name, own), source.weight);
  if (spec.units == 0) return own;

  spec.outputs = {{own.data()->size(), dtype_width(own.dtype())}};
  spec.kernel = [terms, dtype = own.dtype()](const Pass& pass) {
    std::vector<WeightedTerm> filled = terms;
    for (size_t i = 0; i < filled.size(); ++i) filled[i].values = pass.in[i];
    return weighted_sum(filled, dtype, pass.out[0]);
  };
  return {own.dtype(), own.shape(), make_job(std::move(spec))[0]};
}

Checkpoint apply_blend(Checkpoint model, const Node& arguments, StepContext& context) {
  const Node& with = arguments.at("with");
  if (with.entries().empty() || with.entries().size() > kMaxBlendSources)
    with.refuse("`with` takes from 1 to {} sources, each with its weight", kMaxBlendSources);
  const Node& patterns = arguments.at("tensors");
  const std::vector<Pattern> wanted = patterns_of(patterns);
  const LoadRequest request = wanting(patterns);

  std::vector<Checkpoint> partners;
  for (const auto& [source, weight] : with.entries()) {
    partners.push_back(context.load(source, request));
    match_ties(model, partners.back(), wanted, context);
  }
  const std::vector<std::string> names = select_tensors(model.tensors, patterns, context);
  std::vector<BlendSource> sources;
  double rest = 0;
  for (const auto& [source, weight] : with.entries()) {
    Checkpoint& partner = partners[sources.size()];
    warn_of_unblended(model, partner, wanted, source, context);
    rest += weight.number();
    sources.push_back({source.text(), std::move(partner.tensors), to_f32(weight.number(), weight)});
  }
  const Node* self = arguments.find("self");
  const float own_weight = to_f32(self != nullptr ? self->number() : 1 - rest, arguments);
  context.note(fmt::format("the model so far has the weight {}", own_weight));

  for (const std::string& name : names) {
    Tensor& tensor = model.tensors.at(name);
    with_context(name, [&] {
      if (holds_whole_numbers(tensor.dtype()))
        context.leave_alone(name, "not floating point");
      else
        tensor = blend_tensor(name, tensor, own_weight, sources);
    });
  }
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
