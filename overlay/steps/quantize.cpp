#include <algorithm>
#include <map>

#include "base/text.h"
#include "overlay/dialect/expert_layout.h"
#include "overlay/dialect/gguf/llama_cpp.h"
#include "overlay/dialect/mlx.h"
#include "overlay/dialect/weight_choice.h"
#include "overlay/model/layout/model_layout.h"
#include "overlay/model/quant/config_update.h"
#include "overlay/model/quant/encoder.h"
#include "overlay/model/quant/stored_weights.h"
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
  return make_scheme(lower_case(arguments.at("scheme").text()), group_size);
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

void note_layout(const ExpertLayout& layout, SchemeFamily family, StepContext& context) {
  if (layout.parted != 0)
    context.note(fmt::format(
        "{} of experts became {}", count_of(layout.parted, "stack"),
        family == SchemeFamily::Mlx ? "switch_mlp projections" : "one weight for each expert"));
  if (layout.stacked != 0)
    context.note(fmt::format("the experts became {}", count_of(layout.stacked, "stack")));
}

// The weights in sets that share a global scale.
std::vector<ChosenWeights> fused_sets(const ChosenWeights& weights,
                                      const Architecture& architecture) {
  std::vector<ChosenWeights> sets;
  std::map<std::string, size_t> places;
  for (auto* weight : weights) {
    auto matrix = fused_matrix_of(architecture, weight->first);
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

void note_old_transformers(const std::string& weight, const Architecture& architecture,
                           StepContext& context) {
  if (architecture.loader().value_or(Loader::Transformers) == Loader::Transformers &&
      (architecture.has("stacks_experts") || architecture.memory_names(weight).front() != weight))
    context.note(
        "transformers 5.14 loses the scales of weights that it renames or stacks; 5.27 does not");
}

void encode_weights(Tensors& tensors, const std::vector<std::string>& names,
                    const std::shared_ptr<const Scheme>& scheme, const Architecture& architecture) {
  ChosenWeights weights;
  weights.reserve(names.size());
  // A conversion for MLX may have left a chosen one out.
  for (const std::string& name : names)
    if (const auto found = tensors.find(name); found != tensors.end()) weights.push_back(&*found);
  Encoder encoder(scheme);
  const auto encode = [&](const ChosenWeights& set, const ReductionPtr& magnitude) {
    for (auto* weight : set)
      weight->second =
          with_context(weight->first, [&] { return encoder.encode(weight->second, magnitude); });
  };
  if (!scheme->facts().needs_shared_magnitude) return encode(weights, nullptr);
  for (const ChosenWeights& set : fused_sets(weights, architecture))
    encode(set, magnitude_of_set(set));
}

Checkpoint apply_quantize(Checkpoint model, const Node& arguments, StepContext& context) {
  if (const auto* mix =
          std::ranges::find(kMixes, lower_case(arguments.at("scheme").text()), &Mix::name);
      mix != kMixes.end())
    return quantize_to_gguf(std::move(model), *mix, arguments, context);
  if (model.gguf) fail("the model is GGUF, which takes only the schemes that start with gguf-");
  if (const Node* pre = arguments.find("pre")) pre->refuse("`pre` goes only with a scheme of GGUF");
  const std::shared_ptr<const Scheme> scheme = scheme_of(arguments);
  const Scheme::Facts& facts = scheme->facts();
  refuse_unknown_quantization(model);
  const Architecture architecture(model);
  std::vector<std::string> names = choose_weights(model, architecture, facts, arguments, context);
  if (names.empty()) {
    if (context.optional) return model;
    refuse_empty_choice(model.tensors, facts, context.report);
  }
  if (const auto guess = architecture.guess(
          "matrices are linear layers unless their names say otherwise, that loaders keep those "
          "names, and that a tied head is lm_head"))
    context.advise(arguments, *guess);

  ExpertLayout layout =
      lay_out_experts(model.tensors, architecture, std::move(names), facts.family);
  note_layout(layout, facts.family, context);
  if (layout.chosen.empty()) fail("the stacks of experts are empty");
  if (facts.family == SchemeFamily::Mlx) {
    model.required_format = "mlx";
    note_declared_dtype(architecture.config(), model.tensors.at(layout.chosen[0]).dtype(), context);
    if (arguments.find("tensors") == nullptr &&
        (model.loader == Loader::MlxLm || layout.stacked + layout.transposed > 0)) {
      const auto precise = make_scheme("mlx-q8");
      encode_weights(model.tensors,
                     take_precise_weights(layout.chosen, model.tensors, architecture,
                                          precise->facts().group_size),
                     precise, architecture);
    }
    if (layout.stacked > 0) finish_mlx_conversion(model.tensors, architecture, context);
  } else {
    note_old_transformers(layout.chosen[0], architecture, context);
  }
  encode_weights(model.tensors, layout.chosen, scheme, architecture);
  return model;
}

}  // namespace

Step quantize_step() {
  std::vector<std::string_view> schemes = scheme_names();
  for (const Mix& mix : kMixes) schemes.push_back(mix.name);
  return {
      "quantize",
      "Quantizes weights, and updates the config",
      "fp8",
      Step::Form::KeysOrShort,
      {{"scheme", Takes::Text, kRequired, "the scheme", schemes, "scheme", true},
       {"group_size", Takes::Integer, kOptional,
        "the columns that share a scale, if not the scheme's default"},
       {"tensors", Takes::Patterns, kOptional, "the weights to quantize, if not the usual ones"},
       {"skip", Takes::Patterns, kOptional, "tensors to leave as they are"},
       {"pre", Takes::Text, kOptional,
        "for GGUF, llama.cpp's name for the pre-tokenizer, if graftfs cannot tell"}},
      apply_quantize,
      Step::Gguf::Works};
}

}  // namespace graftfs
