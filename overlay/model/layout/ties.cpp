#include "overlay/model/layout/ties.h"

#include <algorithm>
#include <functional>

namespace graftfs {
namespace {

constexpr const char* kTieFlag = "tie_word_embeddings";

// A checkpoint may have the table's names, those in memory, or those of a backbone.
Ties::Group in_own_naming(const Json& listed, const Tensors& tensors,
                          const Architecture& architecture) {
  const std::string& prefix = architecture.base_prefix();
  const std::function<std::string(const std::string&)> namings[] = {
      [](const std::string& name) { return name; },
      [&](const std::string& name) { return architecture.memory_names(name).front(); },
      [&](const std::string& name) {
        return name.starts_with(prefix) ? name.substr(prefix.size()) : name;
      }};
  const auto is_stored = [&](const std::string& name) { return tensors.contains(name); };
  Ties::Group best;
  for (const auto& naming : namings) {
    Ties::Group group;
    for (const Json& name : listed) group.push_back(naming(name.get<std::string>()));
    if (std::ranges::count_if(group, is_stored) > std::ranges::count_if(best, is_stored))
      best = std::move(group);
  }
  return best;
}

// The shortest, since a draft head or a second tower may have one of its own.
std::string shortest_name(const Tensors& tensors, const auto& test) {
  std::string found;
  for (const auto& [name, tensor] : tensors)
    if ((found.empty() || name.size() < found.size()) && test(name)) found = name;
  return found;
}

Ties::Group guessed_group(const Tensors& tensors, const Architecture& architecture,
                          std::string_view likely_head) {
  const std::string embedding = shortest_name(
      tensors, [&](std::string_view name) { return architecture.is(name, Mark::InputEmbedding); });
  if (embedding.empty()) return {};
  std::string head = shortest_name(
      tensors, [&](std::string_view name) { return architecture.is_output_head(name); });
  if (head.empty()) head = likely_head;
  if (head.empty()) {
    const size_t body = embedding.rfind(".model.embed_tokens.");
    head = (body == std::string::npos ? "" : embedding.substr(0, body + 1)) + "lm_head.weight";
  }
  return {embedding, head};
}

}  // namespace

Ties::Ties(const Tensors& tensors, const Architecture& architecture, std::string_view head) {
  const Json* flag = find_setting(architecture.config(), kTieFlag);
  on_ = flag != nullptr ? *flag == true : architecture.has("tied_by_default");
  for (const Json& listed : architecture.fact("ties"))
    if (Group group = in_own_naming(listed, tensors, architecture); !group.empty())
      groups_.push_back(std::move(group));

  const auto holds_embedding = [&](const Group& group) {
    return std::ranges::any_of(group, [&](const std::string& name) {
      return tensors.contains(name) && !architecture.is_output_head(name);
    });
  };
  if (!architecture.is_described() || std::ranges::none_of(groups_, holds_embedding))
    if (Group guessed = guessed_group(tensors, architecture, head); !guessed.empty())
      groups_ = {std::move(guessed)};
  if (!head.empty() || architecture.predicts_tokens()) return;
  for (Group& group : groups_)
    std::erase_if(group, [&](const std::string& name) {
      return !tensors.contains(name) && architecture.is_output_head(name);
    });
}

const Ties::Group* Ties::group_of(std::string_view name) const {
  for (const Group& group : groups_)
    if (std::ranges::find(group, name) != group.end()) return &group;
  return nullptr;
}

std::vector<std::string> Ties::unstored(const Tensors& tensors) const {
  std::vector<std::string> names;
  for (const Group& group : groups_)
    std::ranges::copy_if(group, std::back_inserter(names),
                         [&](const std::string& name) { return !tensors.contains(name); });
  return names;
}

bool keeps_tie_flag(const Architecture& architecture) {
  return architecture.has("tie_scales_output") || !architecture.fact("shared").is_null();
}

void store_tied(Tensors& tensors, const Ties& ties) {
  for (const Ties::Group& group : ties.groups()) {
    const auto is_stored = [&](const std::string& name) { return tensors.contains(name); };
    const Tensor shared = tensors.at(*std::ranges::find_if(group, is_stored));
    for (const std::string& name : group)
      if (!is_stored(name)) add_tensor(tensors, name, shared);
  }
}

void untie(Checkpoint& model, const Ties& ties, const Architecture& architecture) {
  store_tied(model.tensors, ties);
  if (!model.files.contains(kConfigFile) || keeps_tie_flag(architecture)) return;

  Json config = model.read_json();
  // Without this key, T5 and its kin take the flag to mean that their output is scaled.
  if (const Json& key = architecture.fact("output_scale"); key.is_string())
    config.emplace(key.get<std::string>(), config.value(kTieFlag, Json()) != false);
  // Set even where it is absent, since many architectures tie by default.
  config[kTieFlag] = false;
  for (const char* key : {"text_config", "decoder"})
    if (const auto part = config.find(key); part != config.end() && part->is_object())
      if (part->contains(kTieFlag) || architecture.has("tied_by_default"))
        (*part)[kTieFlag] = false;
  model.write_json(config);
}

}  // namespace graftfs
