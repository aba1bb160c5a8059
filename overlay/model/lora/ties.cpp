#include "overlay/model/lora/ties.h"

namespace graftfs {
namespace {

using NameTest = bool (*)(std::string_view);

// The shortest, since a draft head or a second tower may have one of its own.
std::string shortest_name(const Tensors& tensors, NameTest test) {
  std::string found;
  for (const auto& [name, tensor] : tensors)
    if (test(name) && (found.empty() || name.size() < found.size())) found = name;
  return found;
}

// The name that loaders look for, where the checkpoint holds only the embedding.
std::string name_of_tied_head(const std::string& embedding, const LoraAdapter& adapter) {
  for (const auto& [path, module] : adapter.modules)
    if (is_output_head(path + ".weight")) return path + ".weight";
  const size_t body = embedding.rfind(".model.embed_tokens.");
  return (body == std::string::npos ? "" : embedding.substr(0, body + 1)) + "lm_head.weight";
}

// False only if the config lists classes and none of them generates text.
bool may_have_output_head(const Json& config) {
  const Json* classes = find_path(config, "architectures");
  if (classes == nullptr || !classes->is_array() || classes->empty()) return true;
  const std::string names = dump_json(*classes);
  return names.find("CausalLM") != std::string::npos || names.find("LMHead") != std::string::npos ||
         names.find("Generation") != std::string::npos;
}

bool changes_weight(const LoraAdapter& adapter, std::string_view name) {
  const auto found = adapter.modules.find(module_of(name));
  return found != adapter.modules.end() &&
         (found->second.a || found->second.replacements.contains("weight"));
}

// A module to save is a copy with storage of its own, unless the adapter keeps the tie.
void share_replacement(LoraAdapter& adapter, std::string_view from, std::string_view to) {
  const auto source = adapter.modules.find(module_of(from));
  if (source == adapter.modules.end()) return;
  const auto saved = source->second.replacements.find("weight");
  if (saved == source->second.replacements.end()) return;
  if (adapter.options.saves(source->second.path) && !adapter.options.keeps_tie) return;
  adapter.modules[std::string(module_of(to))].replacements.insert(*saved);
}

}  // namespace

bool untie_for_adapter(Checkpoint& model, LoraAdapter& adapter) {
  const std::string embedding = shortest_name(model.tensors, is_input_embedding);
  if (embedding.empty()) return false;
  std::string head = shortest_name(model.tensors, is_output_head);
  const bool head_is_stored = !head.empty();
  if (!head_is_stored) head = name_of_tied_head(embedding, adapter);
  const bool changes_head = changes_weight(adapter, head);
  if (!changes_head && !changes_weight(adapter, embedding)) return false;

  // A config omits the flag where it has its class's default, which for many is true.
  const Json config = model.read_json();
  const Json* flag = find_setting(config, "tie_word_embeddings");
  const bool declared = flag != nullptr && *flag == true;
  if (flag != nullptr && !declared) return false;
  if (config.empty() && (head_is_stored || !changes_head)) return false;
  if (!head_is_stored && !changes_head && !may_have_output_head(config)) return false;

  if (!head_is_stored) add_tensor(model.tensors, head, model.tensors.at(embedding));
  if (declared || !head_is_stored) {
    share_replacement(adapter, embedding, head);
    share_replacement(adapter, head, embedding);
  }
  untie_embeddings(model);
  return true;
}

}  // namespace graftfs
