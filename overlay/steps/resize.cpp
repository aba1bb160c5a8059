#include <algorithm>
#include <string>
#include <utility>

#include "overlay/steps/numbers.h"
#include "overlay/steps/selection.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

Tensor resize_tensor(const Tensor& tensor, size_t axis, uint64_t size) {
  Shape padding = tensor.shape();
  if (size <= padding[axis]) return cut(tensor, axis, 0, size);
  padding[axis] = size - padding[axis];
  return concatenate({tensor, zeros(tensor.dtype(), std::move(padding))}, axis);
}

// Whether it is an embedding or a head with as many rows as the config's `vocab_size`.
bool spans_vocabulary(const std::string& name, const Tensor& tensor, const Json& vocab_size) {
  return (is_input_embedding(name) || is_output_head(name)) && !tensor.is_absent() &&
         tensor.shape().size() == 2 && vocab_size == tensor.shape()[0];
}

void set_vocabulary_size(Json& settings, uint64_t size, const Node& where, StepContext& context) {
  if (settings.contains("vocab_size")) settings["vocab_size"] = size;
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    const auto ids = settings.find(key);
    const auto is_cut = [&](const Json& id) { return id.is_number_unsigned() && id >= size; };
    // Iterating over a number visits the number.
    if (ids != settings.end() && std::any_of(ids->begin(), ids->end(), is_cut))
      context.warn(where, fmt::format("{} lies outside the vocabulary of {}", key, size));
  }
}

// The config follows once no embedding or head has the old size, which may take several steps.
void update_vocabulary_size(const Tensors& before, Checkpoint& model, uint64_t size,
                            const Node& where, StepContext& context) {
  Json config = model.read_json();
  const Json* old_size = find_setting(config, "vocab_size");
  const auto spans = [&](const auto& entry) {
    return spans_vocabulary(entry.first, entry.second, *old_size);
  };
  if (old_size == nullptr || std::ranges::none_of(before, spans) ||
      std::ranges::any_of(model.tensors, spans))
    return;
  set_vocabulary_size(config, size, where, context);
  if (config.contains("text_config"))
    set_vocabulary_size(config["text_config"], size, where, context);
  model.write_json(config);
  context.note(fmt::format("vocab_size is now {}", size));
}

Checkpoint apply_resize(Checkpoint model, const Node& arguments, StepContext& context) {
  const int64_t axis = arguments.at("axis").integer();
  const uint64_t size = side_of(arguments.at("size"));

  Tensors before;
  for (const std::string& name : select_tensors(model.tensors, arguments.at("tensors"), context)) {
    Tensor& tensor = model.tensors.at(name);
    before.emplace(name, tensor);
    tensor = with_context(name, [&] {
      tensor.data();  // Refuses a quantized weight.
      return resize_tensor(tensor, resolve_axis(tensor.shape(), axis), size);
    });
  }
  update_vocabulary_size(before, model, size, arguments, context);
  return model;
}

}  // namespace

Step resize_step() {
  return {"resize",
          "Cuts an axis, or pads it with zeros",
          "{tensors: lm_head.weight, size: 152064}",
          Step::Form::Keys,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to change"},
           {"size", Takes::Integer, kRequired, "the new length of the axis"},
           {"axis", Takes::Integer, "0", "the axis, counted from the end if negative"}},
          apply_resize};
}

}  // namespace graftfs
