#include "overlay/model/quant/declaration.h"

#include <array>

#include "overlay/model/quant/forms.h"

namespace graftfs {
namespace {

constexpr std::string_view kModelOptFile = "hf_quant_config.json";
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

QuantMethod method_named(std::string_view name) {
  if (name.starts_with("modelopt")) return QuantMethod::ModelOpt;
  for (const WeightForm& form : weight_forms())
    if (!name.empty() && form.quant_method == name) return form.method;
  return QuantMethod::Other;
}

void name_method(Declaration& declaration, std::string_view key) {
  const Json& config = declaration.config;
  declaration.name = text_at(config, "quant_method");
  if (key == "quantization" || (declaration.name.empty() && config.contains("bits"))) {
    declaration.name = "mlx";
    declaration.method = QuantMethod::Mlx;
    return;
  }
  if (declaration.name.empty()) {
    const bool from_modelopt = config.contains("quant_algo") || !declaration.side_file.is_null();
    declaration.name = from_modelopt ? "modelopt" : "a method without a name";
  }
  declaration.method = method_named(declaration.name);
  const std::string sparsity = text_at(config, "sparsity_config.format");
  if (!sparsity.empty() && sparsity != "dense") {
    declaration.name += " " + sparsity;
    declaration.method = QuantMethod::Other;
  }
}

}  // namespace

Declaration read_declaration(const Checkpoint& checkpoint) {
  Declaration declaration;
  if (checkpoint.files.contains(kModelOptFile))
    declaration.side_file = checkpoint.read_json(kModelOptFile);
  Json config = checkpoint.read_json();
  visit_declarations(config, [&](const Json& holder, const char* key) {
    if (!declaration.config.is_null()) return;
    declaration.config = holder[key];
    name_method(declaration, key);
  });
  if (declaration.config.is_null() && !declaration.side_file.is_null()) {
    declaration.name = "modelopt";
    declaration.method = QuantMethod::ModelOpt;
  }
  if (declaration.method != QuantMethod::ModelOpt) declaration.side_file = nullptr;
  return declaration;
}

void write_declaration(Checkpoint& checkpoint, const Declaration& declaration) {
  if (!declaration.side_file.is_null()) checkpoint.write_json(declaration.side_file, kModelOptFile);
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
  checkpoint.files.erase(std::string(kModelOptFile));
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
