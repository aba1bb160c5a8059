#include "overlay/dialect/gguf/llama_cpp.h"

#include <utility>

#include "overlay/dialect/gguf/conversion.h"
#include "overlay/model/checks/checks.h"
#include "overlay/model/quant/stored_weights.h"

namespace graftfs {
namespace {

Checkpoint converted_for_llama_cpp(Checkpoint model, const Node& where, StepContext& context) {
  refuse_unknown_quantization(model);
  for (const auto& [name, tensor] : model.tensors) tensor.dtype();  // An absent one throws.
  const std::optional<Loader> named = std::exchange(model.loader, Loader::LlamaCpp);
  const Architecture architecture(model);
  // The finished view no longer has the names and the config that these go by.
  std::vector<Warning> warnings = standing_doubts(model);
  for (std::string& mismatch : find_mismatches(model, architecture))
    warnings.push_back({std::move(mismatch)});
  drop_leftover_scales(model.tensors);

  Conversion conversion = convert_to_gguf(model, architecture);
  for (std::string& misread : conversion.misreads) {
    if (named == Loader::LlamaCpp) throw Error(misread);
    warnings.push_back({std::move(misread)});
  }
  for (std::string& advice : conversion.advice) warnings.push_back({std::move(advice), true});
  for (const Warning& warning : warnings)
    warning.is_advice ? context.advise(where, warning.text) : context.warn(where, warning.text);
  for (std::string& note : conversion.notes) context.note(std::move(note));
  conversion.model.loader = named;
  return std::move(conversion.model);
}

}  // namespace

Checkpoint quantize_to_gguf(Checkpoint model, const Mix& mix, const Node& arguments,
                            StepContext& context) {
  for (const char* key : {"group_size", "tensors", "skip"})
    if (const Node* given = arguments.find(key))
      given->refuse("{} chooses each tensor's type as llama-quantize does, so it takes no `{}`",
                    mix.name, key);
  if (!model.gguf) model = converted_for_llama_cpp(std::move(model), arguments, context);
  if (const Node* pre = arguments.find("pre"))
    model.gguf->keys.insert_or_assign(std::string(kPreTokenizerKey),
                                      GgufValue(GgufType::String, pre->text()));
  for (std::string& note : apply_mix(model, mix)) context.note(std::move(note));
  return model;
}

}  // namespace graftfs
