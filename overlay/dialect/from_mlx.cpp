#include "overlay/dialect/from_mlx.h"

#include <algorithm>

#include "overlay/dialect/dialect.h"
#include "overlay/dialect/mlx_rules.h"
#include "overlay/model/layout/checks.h"
#include "overlay/model/layout/experts.h"
#include "overlay/model/layout/stock.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

bool has_marked(const Tensors& tensors, const auto& test) {
  return std::ranges::any_of(tensors, [&](const auto& entry) { return test(entry.first); });
}

bool has_towers(const Tensors& tensors, const ModelLayout& layout) {
  return has_marked(tensors, [&](std::string_view name) { return layout.is(name, Mark::Tower); });
}

// These show mlx-lm's work in any family.
bool looks_like_mlx(const Tensors::value_type& entry) {
  const auto& [name, tensor] = entry;
  return NameMap::is_mlx_stack(name) ||
         (!tensor.is_absent() && tensor.shape().size() == 3 &&
          (name.ends_with(".embed_q.weight") ||
           (is_routed_expert(name) && name.ends_with(".down_proj.weight"))));
}

class WayBack {
 public:
  WayBack(const Checkpoint& model, Diagnostics& diagnostics)
      : source_(model),
        layout_(model),
        rules_(layout_),
        diagnostics_(diagnostics),
        is_converted_(has_mlx_values(model) != false),
        tensors_(undo_mlx_rules(model.tensors, layout_, rules_, is_converted_)),
        is_changed_(tensors_ != model.tensors) {}

  Checkpoint run() && {
    if (const auto odd = std::ranges::find_if(tensors_, looks_like_mlx); odd != tensors_.end())
      refuse(odd->first, "has MLX's own layout");
    if (const std::optional<Inventory> inventory = find_inventory(layout_, true))
      require_whole(*inventory);
    else
      require_no_signs();
    Checkpoint model = source_;
    model.dialect = &transformers_dialect();
    model.is_converted = false;
    if (!is_changed_) return model;

    restore_settings(model);
    report_changed_deferred();
    model.tensors = std::move(tensors_);
    model.decoded.clear();
    model.metadata["format"] = model.dialect->shard_format();
    model.is_converted = true;
    diagnostics_.report(code::kStepNote, "turned the tensors from MLX's form into transformers'");
    return model;
  }

 private:
  [[noreturn]] void refuse(std::string_view name, std::string_view fault) const {
    if (layout_.is(name, Mark::Tower))
      fail("{:.200} {}; `strip` the towers and their projectors, and then a `base` can supply them",
           name, fault);
    fail("{:.200} {}; start from the model that it was made of", name, fault);
  }

  void require_no_signs() const {
    for (const auto& [name, tensor] : tensors_)
      if (is_turned_convolution(name, tensor)) refuse(name, "has its channels last");
    if (rules_.facts().is_null())
      layout_.report_guess("MLX stores its tensors as transformers does", diagnostics_);
  }

  void require_whole(const Inventory& inventory) {
    const Stock stock = take_stock(tensors_, layout_, inventory, {});
    const bool needs_towers = has_towers(tensors_, layout_);
    Names missing;
    std::vector<const Shortage*> left_out;
    for (const Shortage& shortage : stock.missing) {
      const auto is_its_end = [&](const Json& end) {
        return shortage.implied->name.ends_with(end.get_ref<const std::string&>());
      };
      if (std::ranges::any_of(value_at(rules_.facts(), "zeros"), is_its_end))
        left_out.push_back(&shortage);
      else if (shortage.implied->is_for_text || needs_towers)
        missing.push_back(shortage.name());
    }
    // If nothing is changed or unknown, what is wrong with the model has nothing to do with MLX.
    if (!is_changed_ && layout_.config().contains("auto_map")) return;
    if (is_changed_ || !missing.empty())
      for (const Stock::Entry stranger : stock.strangers)
        if (!may_stay(stranger->first, inventory))
          refuse(stranger->first, "has no place in " + inventory.model_class);
    for (const auto& [entry, implied] : stock.misshapen)
      if (is_changed_ || is_turned_convolution(entry->first, entry->second))
        refuse(entry->first, "does not have the shape that the config implies");
    if (!is_changed_) return;
    if (!missing.empty() && std::ranges::count(source_.allowed, code::kMissingWeights.name) == 0)
      refuse(missing.front(), "would be missing");
    add_zeros(left_out);
  }

  bool may_stay(const std::string& name, const Inventory& inventory) const {
    // The inventory lacks some towers. One that needed no new names is as transformers saved it.
    if (layout_.is(name, Mark::Tower) &&
        std::ranges::all_of(inventory.tensors, &ImpliedTensor::is_for_text))
      return !has_marked(source_.tensors,
                         [](auto& own) { return own.starts_with("language_model."); });
    return layout_.is(name, Mark::Buffer) || layout_.is_mtp(name) ||
           std::ranges::any_of(inventory.ignored, [&](auto& each) { return each.matches(name); });
  }

  void add_zeros(const std::vector<const Shortage*>& left_out) {
    Names names;
    for (const Shortage* shortage : left_out) {
      Shape shape;
      for (const Side& side : shortage->implied->shape.value()) shape.push_back(side.value_or(1));
      add_tensor(tensors_, names.emplace_back(shortage->name()), zeros(Dtype::F32, shape));
    }
    if (!names.empty())
      diagnostics_
          .report(code::kMlxLeftOut,
                  "MLX's form lacks {}, so they are zero, and the view answers as it does "
                  "in MLX; `graft` them from the original model to answer as that does",
                  some_names(names))
          .until({"graft"}, names);
  }

  void restore_settings(Checkpoint& model) const {
    Json config = layout_.config();
    const auto mtp = std::ranges::find_if(
        tensors_, [&](const auto& each) { return layout_.is_mtp(each.first); });
    if (mtp == tensors_.end()) {
      for (const Declared& count : layout_.declared(Setting::MtpLayers))
        make_path(config, count.path()) = 0;
    } else if (is_converted_ && std::ranges::any_of(rules_.all(), &MlxRule::changes_values)) {
      fail(
          "mlx-lm has no MTP head, so there is no telling which norms of {:.200} and its head hold "
          "1 + w; `strip` the head, and then a `base` can supply it",
          mtp->first);
    }
    for (const std::string& section : language_sections(config)) {
      Json& settings = section_at(config, section);
      if (!value_at(settings, "rope_parameters.type").is_string()) continue;
      Json& rope = settings["rope_parameters"];
      if (rope.emplace("rope_type", Json(rope["type"])).second) rope.erase("type");
    }
    if (!config.empty()) model.write_json(config);
  }

  // The final check would no longer recognize these tensors.
  void report_changed_deferred() const {
    for (const auto& [tensor, diagnostic] : source_.deferred)
      if (std::ranges::count(source_.tensors, tensor, &Tensors::value_type::second) >
          std::ranges::count(tensors_, tensor, &Tensors::value_type::second))
        diagnostics_.add(diagnostic);
  }

  const Checkpoint& source_;
  const ModelLayout layout_;
  const MlxRules rules_;
  Diagnostics& diagnostics_;
  bool is_converted_;
  Tensors tensors_;
  bool is_changed_;
};

// Returns the class that generates text for a model_type, or "".
std::string class_for_text(const std::string& model_type) {
  std::string name = text_at(inventory_entry(model_type), "class");
  return name.ends_with("ForCausalLM") ? name : "";
}

// For text alone, the three positions of multimodal RoPE are equal, which makes it the usual one.
void drop_image_positions(Json& config) {
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (!value_at(config, key).is_object()) continue;
    Json& rope = config[key];
    for (const char* each : {"mrope_section", "mrope_interleaved"}) rope.erase(each);
    for (Json& value : rope)
      if (value == "mrope") value = "default";
  }
}

Json config_for_text(const ModelLayout& layout, const std::string& usual_type) {
  const Json& whole = layout.config();
  Json config = section_at(whole, language_sections(whole).back());
  if (class_for_text(text_at(config, "model_type")).empty()) {
    config["model_type"] = usual_type;
    // These have no class for text alone, and take that of the family that they were built on.
    if (!usual_type.ends_with("_text")) drop_image_positions(config);
  }
  config["architectures"] = Json::array({class_for_text(text_at(config, "model_type"))});
  for (const char* key : {"auto_map", "vision_config"}) config.erase(key);
  for (const Names& keys : {layout.keys(Setting::SpecialTokens), layout.keys(Setting::Dtype),
                            Names{"quantization", "quantization_config"}})
    for (const std::string& key : keys)
      if (const Json& value = value_at(whole, key); !value.is_null()) config[key] = value;
  return config;
}

}  // namespace

Checkpoint turned_back_from_mlx(Checkpoint model, Diagnostics& diagnostics) {
  return with_context("graftfs cannot turn this model from MLX's form into transformers'",
                      [&] { return WayBack(model, diagnostics).run(); });
}

void narrow_mlx_to_text(Checkpoint& model, Diagnostics& diagnostics) {
  const ModelLayout layout(model);
  const Json* usual_type = find_path(MlxRules(layout).facts(), "text_type");
  if (usual_type == nullptr || has_towers(model.tensors, layout)) return;
  if (usual_type->is_boolean())
    fail(
        "MLX's form lacks the towers of {:.100}, which has no class for text alone; a `base` can "
        "supply them",
        layout.model_type());
  Tensors renamed;
  for (const auto& [name, tensor] : model.tensors) {
    constexpr std::string_view kWrapper = "language_model.";
    const size_t at = name.find(kWrapper);
    add_tensor(renamed, at == name.npos ? name : std::string(name).erase(at, kWrapper.size()),
               tensor);
  }
  Json config = config_for_text(layout, usual_type->get<std::string>());
  config[layout.keys(Setting::TieFlag).front()] =
      !has_marked(renamed, [&](std::string_view name) { return layout.is_output_head(name); });
  model.tensors = std::move(renamed);
  model.decoded.clear();
  model.write_json(config);
  diagnostics.report(
      code::kMlxLeftOut,
      "MLX's form lacks the towers of {:.100}, so the view is a {}, which takes only "
      "text; a `base` can supply them",
      layout.model_type(), declared_class(config));
}

bool differs_by_mlx(const Checkpoint& model) try {
  const ModelLayout layout(model);
  return std::ranges::any_of(model.tensors, looks_like_mlx) ||
         undo_mlx_rules(model.tensors, layout, MlxRules(layout), has_mlx_values(model) != false) !=
             model.tensors;
} catch (const OutOfDescriptors&) {
  throw;
} catch (const Error&) {
  return true;  // Only a rule that applies can fail.
}

std::optional<bool> has_mlx_values(const Checkpoint& model) {
  // mlx-lm turns the convolutions whenever it changes values, and goes by them as it loads.
  for (const auto& [name, tensor] : model.tensors)
    if (name.ends_with("conv1d.weight") && !tensor.is_absent() && tensor.shape().size() == 3)
      return tensor.shape().back() == 1;
  const auto format = model.metadata.find("format");
  if (format == model.metadata.end()) return std::nullopt;
  return format->second == mlx_dialect().shard_format();
}

}  // namespace graftfs
