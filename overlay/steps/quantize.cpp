#include <algorithm>
#include <map>

#include "base/text.h"
#include "overlay/model/quant/changes.h"
#include "overlay/model/quant/encoder.h"
#include "overlay/model/quant/experts.h"
#include "overlay/model/quant/roles.h"
#include "overlay/model/quant/units.h"
#include "overlay/steps/floats.h"
#include "overlay/steps/quantize_choice.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

using ChosenWeights = std::vector<Tensors::value_type*>;

std::shared_ptr<const Scheme> scheme_of(const Node& arguments) {
  std::optional<uint64_t> group_size;
  if (const Node* given = arguments.find("group_size")) {
    if (given->integer() <= 0) given->refuse("group_size must be positive");
    group_size = given->integer();
  }
  return make_scheme(arguments.at("scheme").text(), group_size);
}

[[noreturn]] void refuse_empty_choice(const Tensors& tensors, const Scheme::Facts& scheme,
                                      const StepReport& report) {
  if (std::ranges::any_of(tensors, [](const auto& entry) { return format_of(entry.second); }))
    fail("no weight is left for {}, since the model is already quantized; `dequantize` it first",
         scheme.name);
  // A matrix says more than a norm does.
  auto example = std::ranges::find_if(report.left_alone, [](const LeftAlone& spared) {
    return spared.reason.starts_with("groups");
  });
  if (example == report.left_alone.end()) example = report.left_alone.begin();
  fail("{} takes none of the tensors{}; choose them with `tensors`, or another scheme", scheme.name,
       example != report.left_alone.end()
           ? fmt::format(" ({}: {})", example->tensor, example->reason)
           : "");
}

// The entries to quantize, once stacked experts are in the layout that loaders want.
ChosenWeights lay_out_weights(Tensors& tensors, const std::vector<std::string>& names,
                              SchemeFamily family, StepContext& context) {
  ChosenWeights weights;
  uint64_t parted = 0;
  for (const std::string& name : names) {
    const auto entry = tensors.find(name);
    std::vector<NamedTensor> parts;
    if (is_stacked_experts(name, entry->second))
      parts = with_context(name, [&] { return parted_experts(name, entry->second, family); });
    if (parts.empty()) {
      weights.push_back(&*entry);
      continue;
    }
    ++parted;
    tensors.erase(entry);
    for (NamedTensor& part : parts) {
      add_tensor(tensors, part.name, std::move(part.tensor));
      weights.push_back(&*tensors.find(part.name));
    }
  }
  if (parted != 0)
    context.note(fmt::format(
        "{} of experts became {}", count_of(parted, "stack"),
        family == SchemeFamily::Mlx ? "switch_mlp projections" : "one weight for each expert"));
  return weights;
}

// The weights in sets that share a global scale.
std::vector<ChosenWeights> fused_sets(const ChosenWeights& weights) {
  std::vector<ChosenWeights> sets;
  std::map<std::string, size_t> places;
  for (auto* weight : weights) {
    auto matrix = fused_matrix_of(weight->first);
    const size_t place =
        matrix ? places.try_emplace(std::move(*matrix), sets.size()).first->second : sets.size();
    if (place == sets.size()) sets.emplace_back();
    sets[place].push_back(weight);
  }
  return sets;
}

ReductionPtr magnitude_of_set(const ChosenWeights& set) {
  const auto& [first_name, first] = *set.front();
  std::vector<DataPtr> inputs;
  for (const auto* weight : set) {
    if (weight->second.dtype() != first.dtype())
      fail("{} and {} share a global scale but not a dtype; `cast` them first", first_name,
           weight->first);
    inputs.push_back(weight->second.data());
  }
  return shared_magnitude(first.dtype(), inputs);
}

// mlx_lm.convert would cast first. A hidden cast loses precision, so that is left to the recipe.
void note_declared_dtype(const Checkpoint& model, const ChosenWeights& weights,
                         StepContext& context) {
  const Json config = model.read_json();
  const Json* declared = find_setting(config, "torch_dtype");
  if (declared == nullptr) declared = find_setting(config, "dtype");
  const std::string_view actual = config_dtype_name(weights.front()->second.dtype());
  if (declared != nullptr && declared->is_string() && declared->get<std::string>() != actual)
    context.note(
        fmt::format("the weights are {} and the config says {}; to quantize from the "
                    "config's dtype, as mlx_lm.convert does, `cast` first",
                    actual, declared->get<std::string>()));
}

void warn_of_partial_blocks(const ChosenWeights& weights, const Node& where, StepContext& context) {
  const auto partial = std::ranges::find_if(weights, [](const auto* weight) {
    const QuantFormat& format = *format_of(weight->second);
    const Shape& shape = weight->second.shape();
    const auto cut_short = [](uint64_t side, uint64_t block) {
      return side > block && side % block != 0;
    };
    return format.block_rows > 1 && (cut_short(shape[0], format.block_rows) ||
                                     cut_short(shape[1], format.encoding.group_size));
  });
  if (partial != weights.end())
    context.warn(where, fmt::format("{} {} ends in partial blocks, which transformers misreads and "
                                    "vLLM may refuse; use fp8",
                                    (*partial)->first, shape_text((*partial)->second.shape())));
}

Checkpoint apply_quantize(Checkpoint model, const Node& arguments, StepContext& context) {
  const std::shared_ptr<const Scheme> scheme = scheme_of(arguments);
  const Scheme::Facts& facts = scheme->facts();
  refuse_unknown_quantization(model);
  const std::vector<std::string> names = choose_weights(model, facts, arguments, context);
  if (names.empty()) {
    if (context.optional) return model;
    refuse_empty_choice(model.tensors, facts, context.report);
  }
  const ChosenWeights weights = lay_out_weights(model.tensors, names, facts.family, context);
  if (facts.family == SchemeFamily::Mlx) {
    model.required_format = "mlx";
    note_declared_dtype(model, weights, context);
  }

  Encoder encoder(scheme);
  const auto encode = [&](const ChosenWeights& set, const ReductionPtr& magnitude) {
    for (auto* weight : set)
      weight->second =
          with_context(weight->first, [&] { return encoder.encode(weight->second, magnitude); });
  };
  if (facts.needs_shared_magnitude)
    for (const ChosenWeights& set : fused_sets(weights)) encode(set, magnitude_of_set(set));
  else
    encode(weights, nullptr);
  warn_of_partial_blocks(weights, arguments, context);
  return model;
}

}  // namespace

Step quantize_step() {
  return {
      "quantize",
      "Quantizes weights, and updates the config",
      "fp8",
      Step::Form::KeysOrShort,
      {{"scheme", Takes::Text, kRequired, "the scheme", scheme_names()},
       {"group_size", Takes::Integer, kOptional,
        "the columns that share a scale, if not the scheme's default"},
       {"tensors", Takes::Patterns, kOptional, "the weights to quantize, if not the usual ones"},
       {"skip", Takes::Patterns, kOptional, "tensors to leave as they are"}},
      apply_quantize};
}

}  // namespace graftfs
