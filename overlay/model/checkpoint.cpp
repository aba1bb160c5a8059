#include "overlay/model/checkpoint.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace graftfs {
namespace {

bool module_is_one_of(std::string_view name, std::span<const std::string_view> modules) {
  const std::string_view module = module_of(name);
  return module != name && std::ranges::any_of(modules, [&](std::string_view last) {
           return module == last ||
                  (module.ends_with(last) && module[module.size() - last.size() - 1] == '.');
         });
}

}  // namespace

DataPtr OtherFile::open(const std::string& name) const {
  return content ? content : whole_file_data(folder->open(name));
}

Json Checkpoint::read_json(std::string_view name) const {
  const auto file = files.find(name);
  if (file == files.end()) return Json::object();
  const DataPtr data = file->second.open(file->first);
  const std::string where = file->second.content ? file->first : data->origin();
  if (data->size() > kMaxJsonBytes)
    fail("{}: larger than the limit of {} bytes", where, kMaxJsonBytes);
  Json value = parse_json(read_all(*data), where);
  if (name == kConfigFile && !value.is_object()) fail("{}: not a JSON object", where);
  return value;
}

void Checkpoint::write_json(const Json& value, std::string_view name) {
  std::string text = dump_json(value);
  mode_t mode = 0444;
  if (const auto file = files.find(name); file != files.end()) {
    // Compared as text, since NaN differs from itself and 1 equals 1.0.
    if (text == dump_json(read_json(name))) return;
    mode = file->second.open(file->first)->traits().mode;
  }
  files[std::string(name)] = {nullptr, inline_data(std::move(text), mode)};
}

const Json* find_setting(const Json& config, std::string_view key) {
  for (const std::string& path : {std::string(key), "text_config." + std::string(key)}) {
    const Json* value = find_path(config, path);
    if (value != nullptr && !value->is_null()) return value;
  }
  return nullptr;
}

bool is_input_embedding(std::string_view name) {
  constexpr std::array<std::string_view, 7> modules{
      "embed_tokens", "wte", "tok_embeddings", "word_embeddings", "embed_in", "embed", "shared"};
  return module_is_one_of(name, modules);
}

bool is_output_head(std::string_view name) {
  constexpr std::array<std::string_view, 3> modules{"lm_head", "embed_out", "output_layer"};
  return module_is_one_of(name, modules) || name == "head.weight" || name == "output.weight";
}

void untie_embeddings(Checkpoint& checkpoint) {
  if (!checkpoint.files.contains(kConfigFile)) return;
  Json config = checkpoint.read_json();
  // Set even where it is absent, since many architectures tie by default.
  config["tie_word_embeddings"] = false;
  if (find_path(config, "text_config.tie_word_embeddings") != nullptr)
    config["text_config"]["tie_word_embeddings"] = false;
  checkpoint.write_json(config);
}

}  // namespace graftfs
