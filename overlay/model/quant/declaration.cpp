#include "overlay/model/quant/declaration.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/quant/gptq_config.h"

namespace graftfs {
namespace {

constexpr const char* kModelOptFile = "hf_quant_config.json";
// The files of GPTQ, AWQ and AutoRound, each with the method that it implies if it names none.
constexpr std::array<std::pair<const char*, const char*>, 3> kColumnMethodFiles{
    {{"quantize_config.json", "gptq"},
     {"quant_config.json", "awq"},
     {"quantization_config.json", ""}}};
// Loaders try the keys in this order.
constexpr std::array<const char*, 3> kDeclarationKeys{"quantization", "quantization_config",
                                                      "compression_config"};

// Other tools use the key `quantization` for other things.
bool is_declaration(std::string_view key, const Json& value) {
  return value.is_object() && !value.empty() && (key != "quantization" || value.contains("bits"));
}

// Calls `visit(holder, key)` for each declaration in `config`.
template <typename Visit>
void visit_declarations(Json& config, const Visit& visit) {
  for (const std::string& section : language_sections(config))
    for (const char* key : kDeclarationKeys)
      if (Json& holder = section_at(config, section); is_declaration(key, value_at(holder, key)))
        visit(holder, key);
}

QuantMethod method_named(std::string_view given) {
  const std::string name = lower_case(given);
  if (name.starts_with("modelopt")) return QuantMethod::ModelOpt;
  if (name == "intel/auto-round") return QuantMethod::AutoRound;
  for (const WeightForm& form : weight_forms())
    if (!name.empty() && form.quant_method == name) return form.method;
  return QuantMethod::Other;
}

void name_method(Declaration& declaration, std::string_view key) {
  const Json& config = declaration.config;
  declaration.name = text_at(config, "quant_method");
  // The first releases of these methods did not name themselves.
  if (declaration.name.empty() && config.contains("desc_act")) declaration.name = "gptq";
  if (declaration.name.empty() && config.contains("load_in_8bit"))
    declaration.name = "bitsandbytes";
  if (key == "quantization" || (declaration.name.empty() && config.contains("bits"))) {
    declaration.name = "mlx";
    declaration.method = QuantMethod::Mlx;
    return;
  }
  if (declaration.name.empty()) {
    const bool from_modelopt = config.contains("quant_algo") || !declaration.side_files.is_null();
    declaration.name = from_modelopt ? "modelopt" : "a method without a name";
  }
  declaration.method = method_named(declaration.name);
  const std::string sparsity = text_at(config, "sparsity_config.format");
  if (!sparsity.empty() && sparsity != "dense") {
    declaration.name += " " + sparsity;
    declaration.method = QuantMethod::Other;
  }
}

bool has_column_codes(const Tensors& tensors) {
  return std::ranges::any_of(tensors, [](const auto& entry) {
    const Quantized* weight = entry.second.quantized();
    return (weight != nullptr ? weight->parts.front().suffix : entry.first).ends_with(".qweight");
  });
}

void read_column_method(const Checkpoint& checkpoint, Declaration& declaration) {
  const auto is_by_columns = [](QuantMethod method) {
    return method == QuantMethod::Gptq || method == QuantMethod::Awq ||
           method == QuantMethod::AutoRound;
  };
  for (const auto& [file, implied] : kColumnMethodFiles) {
    if (!checkpoint.files.contains(file)) continue;
    // A plain model may have kept the file of the one that it was made from.
    const bool decides =
        declaration.method == QuantMethod::Undeclared && has_column_codes(checkpoint.tensors);
    if (!decides && !is_by_columns(declaration.method)) continue;
    Json content = decides ? checkpoint.read_json(file) : checkpoint.try_read_json(file);
    if (content.empty()) continue;
    const std::string name =
        content.contains("quant_method") ? text_at(content, "quant_method") : implied;
    if (decides && !name.empty()) {
      declaration.name = name;
      declaration.method = method_named(name);
    }
    if (method_named(name) == declaration.method) declaration.side_files[file] = std::move(content);
  }
  if (is_by_columns(declaration.method)) choose_column_layout(declaration);
}

template <typename Place>
std::vector<Place*> places_of(Place& config, Place& side_files) {
  std::vector<Place*> places;
  if (!config.is_null()) places.push_back(&config);
  for (Place& file : side_files) places.push_back(&file);
  return places;
}

}  // namespace

std::vector<Json*> Declaration::places() { return places_of(config, side_files); }

std::vector<const Json*> Declaration::places() const { return places_of(config, side_files); }

const Json& Declaration::setting(std::string_view key) const {
  for (const Json* place : places())
    if (const Json& value = value_at(*place, key); !value.is_null()) return value;
  return value_at(config, key);
}

Declaration read_declaration(const Checkpoint& checkpoint) {
  Declaration declaration;
  if (checkpoint.files.contains(kModelOptFile))
    declaration.side_files[kModelOptFile] = checkpoint.read_json(kModelOptFile);
  Json config = checkpoint.read_json();
  visit_declarations(config, [&](const Json& holder, const char* key) {
    if (!declaration.config.is_null()) return;
    declaration.config = holder[key];
    name_method(declaration, key);
  });
  if (declaration.config.is_null() && !declaration.side_files.is_null()) {
    declaration.name = "modelopt";
    declaration.method = QuantMethod::ModelOpt;
  }
  if (declaration.method != QuantMethod::ModelOpt) declaration.side_files = nullptr;
  read_column_method(checkpoint, declaration);
  return declaration;
}

void write_declaration(Checkpoint& checkpoint, const Declaration& declaration) {
  for (const auto& file : declaration.side_files.items())
    checkpoint.write_json(file.value(), file.key());
  if (declaration.config.is_null()) return;
  Json config = checkpoint.read_json();
  bool written = false;
  visit_declarations(config, [&](Json& holder, const char* key) {
    holder[key] = declaration.config;
    written = true;
  });
  if (!written) {
    if (declaration.method == QuantMethod::Mlx) config["quantization"] = declaration.config;
    config["quantization_config"] = declaration.config;
  }
  checkpoint.write_json(config);
}

void erase_declaration(Checkpoint& checkpoint) {
  checkpoint.files.erase(kModelOptFile);
  for (const auto& [file, implied] : kColumnMethodFiles) checkpoint.files.erase(file);
  if (!checkpoint.files.contains(kConfigFile)) return;
  Json config = checkpoint.read_json();
  visit_declarations(config, [](Json& holder, const char* key) { holder.erase(key); });
  checkpoint.write_json(config);
}

uint64_t count_in(const Json& value) {
  if (!value.is_number_integer()) return 0;
  const auto count = value.get<uint64_t>();
  return count <= kGiB ? count : 0;
}

std::vector<std::string> texts_in(const Json& list) {
  std::vector<std::string> texts;
  for (const Json& item : list)
    if (item.is_string()) texts.push_back(item.get<std::string>());
  return texts;
}

}  // namespace graftfs
