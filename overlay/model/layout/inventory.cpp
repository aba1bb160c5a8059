#include "overlay/model/layout/inventory.h"

#include <algorithm>

#include "base/text.h"
#include "overlay/model/layout/expression.h"

namespace graftfs {
namespace {

// Past this, a list's length is taken from the tensors, so that a config cannot make the check
// slow.
constexpr uint64_t kLongestCheckedList = 1 << 16;

Json part_named(const Json& name) {
  const Json own = inventory_entry(name.get_ref<const std::string&>());
  Json facts = own.contains("like") ? part_named(own.at("like")) : Json::object();
  facts.merge_patch(own);
  facts.erase("like");
  return facts;
}

// A part of a model, with the section of the config that describes it.
struct ConfiguredPart {
  ConfiguredPart(const Json& config, const Json& section, Json own)
      : facts(std::move(own)), evaluator(config, section, facts) {}

  const Json facts;
  const Evaluator evaluator;
};

struct PartPlace {
  std::string prefix;
  bool is_sure = true, is_needed = true, is_for_text = true;
};

void add_part(Inventory& inventory, const std::shared_ptr<const ConfiguredPart>& part,
              const PartPlace& place) {
  const Evaluator& evaluator = part->evaluator;
  const bool is_sure = place.is_sure && evaluator.holds(part->facts.value("assumes", "")) == true;
  const auto size = [&](std::string_view text) { return is_sure ? evaluator.size(text) : Side(); };
  const size_t first = inventory.tensors.size();
  for (const auto& [name, rule] : part->facts.get_ref<const Json::object_t&>()) {
    if (name == "assumes" || name.find_first_of("~=") == 0 || name.ends_with('.')) continue;
    ImpliedTensor tensor{.name = place.prefix + name, .is_for_text = place.is_for_text};
    const std::string shape = rule.is_array() ? rule[0] : rule;
    std::string condition = rule.is_array() ? rule[1] : "";
    if (shape != "*") tensor.shape.emplace();
    if (tensor.shape && !shape.empty())
      for (const std::string_view side : split_at(shape, ", ")) tensor.shape->push_back(size(side));
    for (size_t at = name.find('#'); at != name.npos; at = name.find('#', at + 1)) {
      const Side length = size(part->facts.value(name.substr(0, at + 1) + ".", "?"));
      tensor.lengths.push_back(length <= kLongestCheckedList ? length : Side());
    }
    tensor.is_in_memory = condition.starts_with("?m");
    if (!is_sure || !place.is_needed) condition = "?";
    if (condition != "?")
      tensor.group = fmt::format("{} {} {}", first, name.substr(0, name.find('#') + 1), condition);
    tensor.is_needed = [part, condition](uint64_t layer) {
      return part->evaluator.holds(condition, layer);
    };
    inventory.tensors.push_back(std::move(tensor));
  }
}

// Returns the entry for a model that another has inside it, or null.
Json backbone_of(const std::string& model_type) {
  const Json parts = inventory_entry(model_type).value("parts", Json());
  return parts.size() == 2 && parts[1][2].get<std::string>().empty() ? parts[1][0] : Json();
}

}  // namespace

std::optional<Inventory> find_inventory(const ModelLayout& layout, bool needs_heads) {
  const Json& config = layout.config();
  const std::string model_type = text_at(config, "model_type"), model_class = layout.model_class();
  Json family = inventory_entry(model_class);
  if (family.value("model_type", "") != model_type) family = inventory_entry(model_type);
  // A config that names neither a class nor a width is a stub, and implies nothing.
  if (!family.contains("parts") || (model_class.empty() && !layout.count(Setting::HiddenSize)))
    return std::nullopt;
  // Older configs have spellings such as LLaMAForCausalLM.
  const bool is_own = lower_case(text_at(family, "class")) == lower_case(model_class);
  const Json head = family.value("kin", Json::object()).value(model_class, Json());
  if (!is_own && head.is_null() && !model_class.empty()) return std::nullopt;

  Inventory inventory{model_class.empty() ? model_type : model_class};
  for (const Json& pattern : family.value("ignored", Json::array()))
    inventory.ignored.emplace_back(pattern.get<std::string>());
  const Json& parts = family.at("parts");
  const auto is_language = [](const Json& part) { return part[2] == "text_config"; };
  const bool has_towers = std::ranges::any_of(parts, is_language);
  for (const Json& part : parts) {
    const bool has_heads = &part == &parts.front();
    PartPlace place{.prefix = part[1],
                    .is_needed = (is_own && needs_heads) || !has_heads,
                    .is_for_text = !has_towers || is_language(part)};
    const Json* section = &section_at(config, part[2].get<std::string>());
    // An older config has the settings of its language model at the top.
    if (!section->is_object() && is_language(part)) section = &config;
    place.is_sure = section->is_object();
    const std::string given = section == &config ? "" : text_at(*section, "model_type");
    const bool is_other = part.size() > 3 && !given.empty() && part[3] != given;
    const Json name = !is_other ? part[0] : is_language(part) ? backbone_of(given) : Json();
    if (!name.is_null())
      add_part(inventory, std::make_shared<ConfiguredPart>(config, *section, part_named(name)),
               place);
  }
  if (!is_own && head.is_string() && !head.get<std::string>().empty())
    add_part(inventory, std::make_shared<ConfiguredPart>(config, config, Json{{head, "?, ?"}}), {});
  for (ImpliedTensor& tensor : inventory.tensors)
    tensor.is_for_text = tensor.is_for_text || layout.is_head(tensor.name);
  return inventory;
}

}  // namespace graftfs
