#include <algorithm>
#include <cmath>
#include <deque>
#include <unordered_set>
#include <utility>

#include "base/text.h"
#include "codec/arithmetic.h"
#include "overlay/dialect/sentence_files.h"
#include "overlay/model/merge/tokens.h"
#include "overlay/model/merge/trained_settings.h"
#include "overlay/model/merge/unmergeable.h"
#include "overlay/model/names.h"
#include "overlay/model/quant/format.h"
#include "overlay/model/quant/forms.h"
#include "overlay/recipe/selection.h"
#include "overlay/source/file_names.h"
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

using BlendSources = std::deque<BlendSource>;

void refuse_packed(const Tensor& tensor, std::string_view where, std::string_view way_out) {
  if (tensor.quantized() == nullptr) return;
  fail(
      "it is quantized {}, as {}; {}", where, format_of(tensor)->name,
      can_decode(tensor) ? way_out : "graftfs cannot decode that, so blend the unquantized models");
}

const Tensor& blend_partner(BlendSource& source, const std::string& name, const Tensor& own) {
  const Tensor* found = source.find(name);
  if (found == nullptr)
    fail("{} has no such tensor; leave it out of `tensors`, or rename it in a view", source.label);
  source.used.insert(found);
  const Tensor& partner = *found;
  refuse_packed(partner, "in " + source.label,
                "`dequantize` that in a view, and blend with view:NAME");
  with_context("in " + source.label, [&] { float_data(partner); });
  if (partner.shape() != own.shape())
    fail("its shape is {} here and {} in {}; resize one, or leave it out of `tensors`",
         shape_text(own.shape()), shape_text(partner.shape()), source.label);
  return partner;
}

Tensor blend_tensor(const std::string& name, const Tensor& own, float own_weight,
                    BlendSources& sources) {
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

// Returns the tensor that stays, which is the heir's if there is one.
Tensor keep_whole_numbers(const std::string& name, const Tensor& own, const BlendSource* heir,
                          BlendSources& sources, WholeNumbers& whole_numbers) {
  const Tensor* inherited = heir != nullptr ? heir->find(name) : nullptr;
  const bool fits = inherited != nullptr && inherited->quantized() == nullptr &&
                    inherited->dtype() == own.dtype() && inherited->shape() == own.shape();
  const Tensor& kept = fits ? *inherited : own;
  for (BlendSource& source : sources) {
    const Tensor* other = source.find(name);
    source.used.insert(other);
    if (source.weight != 0) whole_numbers.compare(name, kept, other, source.label);
  }
  return kept;
}

// If nothing is left of the model so far, the source with the most weight is its heir.
const BlendSource* find_heir(const BlendSources& sources, float own_weight) {
  // Weights such as 0.1, 0.2 and 0.7 do not add up to exactly 1.
  constexpr float kNoWeight = 1e-9F;
  const BlendSource& largest = *std::ranges::max_element(sources, {}, &BlendSource::weight);
  return std::abs(own_weight) < kNoWeight && largest.weight > 0 ? &largest : nullptr;
}

// Gives the model the settings and the tokenizer that its new weights were trained with.
void inherit_settings(const BlendSource& heir, Checkpoint& model, Diagnostics& diagnostics) {
  const ModelLayout own(model);
  const bool is_other_type = heir.has_other_type(own);
  if (is_other_type || !differing_settings(heir.layout, own).empty()) {
    const bool was_tied = Ties(model.tensors, own).are_on();
    Json config = heir.layout.config();
    // The tensors keep their names, dtypes and ties.
    if (!is_other_type && own.config().contains("architectures"))
      config["architectures"] = own.config().at("architectures");
    model.write_json(config);
    if (const Json& dtype = own.value(Setting::Dtype); dtype.is_string())
      declare_dtype(model, dtype.get<std::string>(), false);
    const ModelLayout layout(model);
    if (const Ties ties(model.tensors, layout); ties.are_on() && !was_tied)
      untie(model, ties, layout, diagnostics);
    diagnostics.report(code::kStepNote, "the config is now that of {}", heir.label);
  }
  take_tokenizer(heir.model, model);
  take_sentence_files(model, heir.model);
  if (const auto file = heir.model.files.find(kAdapterConfigFile);
      file != heir.model.files.end() && model.files.contains(kAdapterConfigFile))
    model.files[file->first] = file->second;
}

// Returns the tensors of `source` that were not blended, and that the model lacks.
std::vector<std::string_view> unblended(const BlendSource& source, const Checkpoint& model) {
  std::vector<std::string_view> extra;
  for (const auto& [name, tensor] : source.model.tensors)
    if (!source.used.contains(&tensor) && !model.tensors.contains(name) && !source.ties(name) &&
        !source.layout.is(name, Mark::Buffer))
      extra.push_back(name);
  return extra;
}

// Reports where the sources disagree with the result, as far as the blended `names` are concerned.
void compare_sources(const BlendSources& sources, const Checkpoint& model, const Names& names,
                     const std::vector<Pattern>& wanted, bool is_whole, Diagnostics& diagnostics) {
  const ModelLayout layout(model);
  const bool has_layers =
      std::ranges::any_of(names, [](auto& name) { return cut_at_layer(name).has_value(); });
  const auto table = std::ranges::find_if(names, [&](const std::string& name) {
    const auto entry = model.tensors.find(name);
    return entry != model.tensors.end() && layout.spans_vocabulary(*entry);
  });
  Tokenizers tokenizers;
  for (const BlendSource& source : sources) {
    if (source.weight == 0) continue;
    std::vector<std::string_view> extra = unblended(source, model);
    std::erase_if(extra, [&](std::string_view name) { return !matches_any(wanted, name); });
    if (!extra.empty())
      diagnostics
          .report(code::kUnmergedWeights,
                  "{} has {} that this model lacks, such as {}; they are left out", source.label,
                  count_of(extra.size(), "tensor"), extra[0])
          .at(source.place);
    if (table != names.end())
      check_same_tokens(model, "this model", source, *table, source.place, tokenizers, diagnostics);
    // A blend of some tensors is not meant to take in the rest of the model.
    if (std::ranges::count(wanted, "*", &Pattern::text) > 0)
      source.report_other_weights(model, source.place, diagnostics);
    if (!is_whole && !has_layers) continue;
    source.compare_config(layout, "this model", source.place, diagnostics);
    if (source.has_other_type(layout))
      diagnostics
          .report(code::kConfigsDiffer, "{} has another model_type than this model", source.label)
          .at(source.place);
  }
}

Checkpoint apply_blend(Checkpoint model, const Node& arguments, StepContext& context) {
  const Node& with = arguments.at("with");
  if (with.entries().empty() || with.entries().size() > kMaxBlendSources)
    with.refuse("`with` takes from 1 to {} sources, each with its weight", kMaxBlendSources);
  const Node& patterns = arguments.at("tensors");
  const std::vector<Pattern> wanted = patterns_of(patterns);
  const LoadRequest request = wanting(patterns);

  BlendSources sources;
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

  const bool is_whole = names.size() == model.tensors.size();
  const BlendSource* heir = is_whole ? find_heir(sources, own_weight) : nullptr;

  // Factors are right only if they all come from one adapter.
  const auto weighty = std::ranges::count_if(sources, [](auto& each) { return each.weight != 0; });
  if (const auto factor = std::ranges::find_if(names, is_adapter_factor);
      factor != names.end() &&
      !(heir != nullptr ? weighty == 1 && heir->weight == 1 : weighty == 0 && own_weight == 1)) {
    report_adapter_factor(*factor, context);
    // An error about their ranks would hide the cause.
    if (std::ranges::count(model.allowed, code::kAdapterFactors.name) == 0) return model;
  }

  WholeNumbers whole_numbers(layout, context);
  for (const std::string& name : names) {
    Tensor& tensor = model.tensors.at(name);
    with_context(name, [&] {
      refuse_packed(tensor, "here", "add the step `dequantize` first");
      if (holds_whole_numbers(tensor.dtype())) {
        context.leave_alone(name, "not floating point");
        tensor = keep_whole_numbers(name, tensor, heir, sources, whole_numbers);
      } else {
        tensor = blend_tensor(name, tensor, own_weight, sources);
      }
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
  if (heir != nullptr && unblended(*heir, model).empty()) inherit_settings(*heir, model, context);
  compare_sources(sources, model, names, wanted, is_whole, context);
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
