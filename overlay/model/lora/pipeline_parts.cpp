#include "overlay/model/lora/pipeline_parts.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/file.h"
#include "base/text.h"
#include "overlay/model/layout/diffusion_modules.h"
#include "overlay/source/file_names.h"
#include "overlay/suggestion.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// A pipeline has one or the other, and kohya calls both unet.
constexpr std::string_view kDenoiser = "unet or transformer";
constexpr std::string_view kFirstEncoder = "text_encoder", kSecondEncoder = "text_encoder_2",
                           kThirdEncoder = "text_encoder_3";

struct PartPrefix {
  std::string_view prefix, part;
};

// How Diffusers starts the names of a part. These are also the names of its folders.
constexpr PartPrefix kPartFolders[] = {{"unet", kDenoiser},
                                       {"transformer", kDenoiser},
                                       {"transformer_2", "transformer_2"},
                                       {kFirstEncoder, kFirstEncoder},
                                       {kSecondEncoder, kSecondEncoder},
                                       {kThirdEncoder, kThirdEncoder}};

// How the other tools' adapters do.
constexpr PartPrefix kAdapterPrefixes[] = {
    {"diffusion_model.", kDenoiser}, {"lora_unet_", kDenoiser},    {"lora_transformer_", kDenoiser},
    {"lora_te_", kFirstEncoder},     {"lora_te1_", kFirstEncoder}, {"lora_te2_", kSecondEncoder},
    {"lora_te3_", kThirdEncoder}};

// Where the parts lie in a model that is one file. ComfyUI's adapters use some of these too.
constexpr PartPrefix kPartRoots[] = {{kDenoiserRoot, kDenoiser},
                                     {"cond_stage_model.transformer.", kFirstEncoder},
                                     {"cond_stage_model.model.", kFirstEncoder},
                                     {"conditioner.embedders.0.transformer.", kFirstEncoder},
                                     {"conditioner.embedders.0.model.", kSecondEncoder},
                                     {"conditioner.embedders.1.model.", kSecondEncoder},
                                     {"text_encoders.clip_l.transformer.", kFirstEncoder},
                                     {"text_encoders.clip_g.transformer.", kSecondEncoder},
                                     {"text_encoders.t5xxl.transformer.", kThirdEncoder}};

// Returns "" if no part has a folder of this name.
std::string_view part_in_folder(std::string_view folder) {
  const auto* found = std::ranges::find(kPartFolders, folder, &PartPrefix::prefix);
  return found != std::end(kPartFolders) ? found->part : "";
}

// The parts that a model holds, each with the start of its tensors' names.
using HeldParts = std::map<std::string_view, std::string_view>;

// Text encoders have the same names and may have the same shapes, so only their place tells.
HeldParts evident_parts(const Checkpoint& model) {
  HeldParts held;
  for (const auto& [root, part] : kPartRoots)
    if (has_name_under(model.tensors, root)) held.emplace(part, root);
  if (!held.empty()) return held;
  if (model.stored) {
    const Path path = model.stored->folder->label();
    const Path folder = has_source_ending(path.native()) ? path.parent_path() : path;
    if (const auto part = part_in_folder(folder.filename().native()); !part.empty())
      return {{part, ""}};
  }
  const std::string kind = text_at(model.try_read_json(), "_class_name");
  if (contains_any(kind, {"UNet", "Transformer", "DiT"}) && !contains(kind, "ControlNet"))
    return {{kDenoiser, ""}};
  return {};
}

std::string parts_text(const auto& by_part) {
  std::vector<std::string_view> parts;
  parts.reserve(by_part.size());
  for (const auto& entry : by_part) parts.push_back(entry.first);
  return fmt::format("{}", fmt::join(parts, ", "));
}

HeldParts chosen_parts(HeldParts held, const std::string& choice) {
  const std::string_view part = part_in_folder(choice);
  if (part.empty()) {
    std::vector<std::string_view> known;
    for (const PartPrefix& folder : kPartFolders) known.push_back(folder.prefix);
    fail("there is no part '{}'{}", choice, suggestion(choice, known));
  }
  if (held.contains(part)) return {{part, held.at(part)}};
  // The adapters of a second denoiser are often saved under the name of the first.
  const auto denoises = [](std::string_view each) { return contains(each, "transformer"); };
  if (held.empty() || (held.size() == 1 && denoises(held.begin()->first) && denoises(part)))
    return {{part, held.empty() ? "" : held.begin()->second}};
  fail("`part` is {}, but the model's folder or names show that it is {}", choice,
       parts_text(held));
}

// Returns a module's path within its part. `name` is what any `rename` has made of it.
std::string_view path_in_part(std::string_view name, const AdaptedModule& module) {
  const PartName now = cut_at_part(name);
  return now.part == cut_at_part(module.path).part ? now.rest : name;
}

// A file without a config is the denoiser, unless it has only the modules of another part.
HeldParts guessed_parts(const LoraAdapter& adapter, const Checkpoint& model) {
  const DiffusionModules modules(model, "");
  std::set<std::string_view> fitting;
  for (const auto& [name, module] : adapter.modules)
    if (!modules.find(path_in_part(name, module)).empty())
      fitting.insert(cut_at_part(module.path).part);
  const Json config = model.try_read_json();
  const bool is_of_transformers = config.contains("model_type");
  if (!is_of_transformers && !config.contains("_class_name") &&
      (fitting.empty() || fitting.contains(kDenoiser)))
    return {{kDenoiser, ""}};
  if (is_of_transformers) fitting.erase(kDenoiser);
  if (fitting.empty())
    fail(
        "the model is no part of a diffusion pipeline that the adapter has factors for; if it is "
        "an adapter of PEFT, name the folder that has its {}",
        kAdapterConfigFile);
  fail(step_key("part"),
       "cannot tell which part of a pipeline the model is, and the adapter's factors for {} may "
       "fit it; name the model by its folder in the pipeline, or give that folder's name as `part`",
       fmt::join(fitting, " and "));
}

HeldParts find_held_parts(const LoraAdapter& adapter, const Checkpoint& model,
                          const std::string& choice) {
  if (model.files.contains("model_index.json"))
    fail(
        "the model is a whole pipeline, whose parts Diffusers loads from its subfolders; name one "
        "of those, or a single file");
  HeldParts held = evident_parts(model);
  if (!choice.empty()) held = chosen_parts(std::move(held), choice);
  if (held.empty()) return guessed_parts(adapter, model);
  // kohya and ComfyUI count T5 as the third encoder, even where it is the second.
  if (held.contains(kSecondEncoder) && has_name_under(model.tensors, "encoder.block."))
    held.emplace(kThirdEncoder, "");
  return held;
}

void swap_halves(std::optional<NamedTensor>& factor) {
  if (!factor || factor->tensor.shape().empty()) return;
  const Tensor whole = factor->tensor;
  const uint64_t rows = whole.shape()[0], half = rows / 2;
  factor->tensor = concatenate({cut(whole, 0, half, rows - half), cut(whole, 0, 0, half)}, 0);
}

// Gathers modules under the model's paths, and lets no two of them change the same rows.
class ModulePlacer {
 public:
  explicit ModulePlacer(const Checkpoint& model) : model_(model) {}

  void add(std::string_view root, const std::string& name, AdaptedModule module) {
    const DiffusionModule found = find(root, name, module);
    for (const StoredRows& run : found.stored) claim(run, module);
    if (found.swaps_halves) {
      swap_halves(module.b);
      swap_halves(module.bias);
    }
    // Some models have a 1 by 1 convolution where others have a matrix, and adapters serve both.
    module.convolution = model_.tensors.at(found.stored[0].tensors[0]).shape().size() > 2;
    module.stored = found.stored;
    placed.emplace(found.path, std::move(module));
  }

  decltype(LoraAdapter::modules) placed;

 private:
  DiffusionModule find(std::string_view root, const std::string& name,
                       const AdaptedModule& module) {
    const DiffusionModules& modules = indexes_.try_emplace(root, model_, root).first->second;
    const std::vector<DiffusionModule> found = modules.find(path_in_part(name, module));
    if (found.empty())
      fail(step_key("rename"),
           "the adapter's '{}' would be unused, since the model has no such module; the original "
           "names and those of Diffusers stand for each other only in SD, SDXL and FLUX.1, so if "
           "it is an adapter for this model, map '{}' with `rename`",
           module.a->name, name);
    if (found.size() > 1)
      fail(step_key("rename"),
           "the adapter's '{}' could be for '{}' or for '{}'; map '{}' to one with `rename`",
           module.a->name, found[0].path, found[1].path, name);
    return found[0];
  }

  void claim(const StoredRows& run, const AdaptedModule& module) {
    const std::string& weight = run.tensors[0];
    for (const char* scale : {".scale_weight", ".comfy_quant"})
      if (model_.tensors.contains(std::string(module_of(weight)) + scale))
        fail("'{}' is quantized in ComfyUI's way, which is not decoded; start from plain weights",
             weight);
    constexpr size_t kAllRows = SIZE_MAX;
    const size_t part = run.parts.empty() ? kAllRows : run.part;
    for (const auto& [other, user] : users_[weight])
      if (other == part || other == kAllRows || part == kAllRows)
        fail("the adapter's '{}' and '{}' both change '{}'; strip one module", user, module.a->name,
             weight);
    users_[weight].emplace(part, module.a->name);
  }

  const Checkpoint& model_;
  std::map<std::string_view, DiffusionModules> indexes_;        // By root.
  std::map<std::string, std::map<size_t, std::string>> users_;  // By weight, and then by its part.
};

}  // namespace

PartName cut_at_part(std::string_view name) {
  const size_t dot = name.find('.');
  if (const auto part = part_in_folder(name.substr(0, dot)); dot != name.npos && !part.empty())
    return {part, name.substr(dot + 1), true};
  for (const std::span<const PartPrefix> prefixes :
       {std::span<const PartPrefix>(kAdapterPrefixes), std::span<const PartPrefix>(kPartRoots)})
    for (const auto& [prefix, part] : prefixes)
      if (name.starts_with(prefix)) return {part, name.substr(prefix.size()), true};
  // Diffusers' converter to kohya's names flattens this prefix, and does not replace it.
  constexpr std::string_view kFlattened = "transformer_";
  if (dot == name.npos && name.starts_with(kFlattened))
    return {kDenoiser, name.substr(kFlattened.size()), true};
  return {kDenoiser, name, false};
}

void place_in_pipeline(LoraAdapter& adapter, const Checkpoint& model, const PartChoice& choice,
                       Diagnostics& diagnostics) {
  const HeldParts held = find_held_parts(adapter, model, choice.part);
  ModulePlacer placer(model);
  std::map<std::string_view, uint64_t> left;
  for (auto& [name, module] : adapter.modules) {
    const std::string_view part = cut_at_part(module.path).part;
    if (held.contains(part))
      placer.add(held.at(part), name, std::move(module));
    else
      ++left[part];
  }
  adapter.modules = std::move(placer.placed);
  if (adapter.modules.empty() && !choice.optional) {
    if (held.contains("transformer_2") && left.contains(kDenoiser))
      fail(step_key("part", "transformer"),
           "the adapter has no factors under the name transformer_2; if those of its transformer "
           "are meant for this model, say `part: transformer`");
    fail("the model is {}, but the adapter has factors only for {}", parts_text(held),
         parts_text(left));
  }
  // Whoever names the part knows that there are others.
  for (const auto& [part, count] : left)
    diagnostics.report(choice.part.empty() ? code::kUnmergedWeights : code::kStepNote,
                       "the adapter's factors for {} of {} are left for a view of that part",
                       count_of(count, "module"), part);
}

}  // namespace graftfs
