#include "overlay/model/layout/vocabulary.h"

#include <fmt/core.h>

#include <algorithm>

namespace graftfs {

bool spans_vocabulary(const Architecture& architecture, const Tensors::value_type& entry) {
  const auto& [name, tensor] = entry;
  if (tensor.is_absent() || tensor.shape().size() != 2) return false;
  const Json* size = find_setting(architecture.config(), "vocab_size");
  return size != nullptr && *size == tensor.shape()[0] &&
         (architecture.is(name, Mark::InputEmbedding) || architecture.is_output_head(name));
}

std::vector<std::string> set_vocabulary_size(Checkpoint& model, uint64_t size) {
  std::vector<std::string> warnings;
  const auto set_in = [&](Json& settings) {
    if (settings.contains("vocab_size")) settings["vocab_size"] = size;
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
      const auto ids = settings.find(key);
      const auto is_cut = [&](const Json& id) { return id.is_number_unsigned() && id >= size; };
      // Iterating over a number visits the number.
      if (ids != settings.end() && std::any_of(ids->begin(), ids->end(), is_cut))
        warnings.push_back(fmt::format("{} lies outside the vocabulary of {}", key, size));
    }
  };
  Json config = model.read_json();
  set_in(config);
  if (config.contains("text_config")) set_in(config["text_config"]);
  model.write_json(config);
  return warnings;
}

}  // namespace graftfs
