#include "overlay/model/lora/adapter_formats.h"

#include <re2/re2.h>

#include <algorithm>

#include "base/text.h"
#include "overlay/model/lora/adapter.h"
#include "overlay/source/file_names.h"

namespace graftfs {

const AdapterFormat& adapter_format_of(const Checkpoint& source) {
  for (const AdapterFormat* format :
       {&kMlxAdapter, &kPeftAdapter, &kKohyaAdapter, &kDiffusersAdapter})
    if (format->recognises(source)) return *format;
  if (is_named_as_adapter(source) || holds_only_an_adapter(source))
    fail("the adapter has no {}; name the folder that PEFT saved", kAdapterConfigFile);
  fail("{} is no adapter: it has neither {} nor the factors of a LoRA of Diffusers or kohya",
       source.stored ? source.stored->label : "the source", kAdapterConfigFile);
}

std::string find_adapter_file(const Folder& folder) {
  const auto has = [&](std::string_view name) {
    return std::ranges::binary_search(folder.names(), name);
  };
  for (const std::string_view name : kAdapterWeightFiles)
    if (has(name)) return std::string(name);
  // The other formats take any name, so only a file that is alone can be the one.
  std::vector<std::string> files = top_level_files(folder, kShardEnding);
  if (files.empty())
    for (const std::string& name : top_level_files(folder, ""))
      if (has_torch_ending(name) && !describes_training(name)) files.push_back(name);
  if (files.empty())
    fail("{}: it has no {}; an adapter of PEFT, mlx-lm, Diffusers or kohya is needed",
         folder.label(), single_shard_name(kAdapterStem));
  if (files.size() > 1 || has(kAdapterConfigFile))
    fail("{}: it has no {}; if {}{} is a LoRA of Diffusers or kohya, name that file itself",
         folder.label(), single_shard_name(kAdapterStem), files[0],
         files.size() > 1 ? fmt::format(" or another of its {} files", files.size()) : "");
  return files[0];
}

bool is_adapter_factor(std::string_view name) {
  // These are the names of PEFT, mlx-lm, Diffusers, kohya and LyCORIS.
  static const RE2 form(
      R"((^|[._])(lora_(embedding_)?[ABab]|lora(_linear_layer)?[._](down|up)|(lokr|hada)_w[12]\w*)"
      R"(|vera_lambda_[bd])(\.|$))");
  return contains_any(name, {"lora", "lokr_", "hada_", "vera_"}) &&
         RE2::PartialMatch({name.data(), name.size()}, form);
}

bool is_named_as_adapter(const Checkpoint& model) { return model.stem.starts_with("adapter"); }

bool is_configured_adapter(const Checkpoint& model) {
  if (model.files.contains(kAdapterConfigFile)) return is_named_as_adapter(model);
  // A trainer's checkpoint may have the names of Diffusers' factors too, and another scale.
  return (model.metadata.contains(kLoraSettingsKey) || model.stem == "pytorch_lora_weights" ||
          kKohyaAdapter.recognises(model)) &&
         holds_only_an_adapter(model);
}

bool holds_only_an_adapter(const Checkpoint& model) {
  if (model.stem == kAdapterStem) return true;
  const auto is_of_base = [](std::string_view name) {
    return contains(name, ".base_layer.") && !contains_any(name, {"embed", "head"});
  };
  const auto name = &Tensors::value_type::first;
  return std::ranges::count_if(model.tensors, is_adapter_factor, name) >
             std::ssize(model.tensors) / 2 &&
         std::ranges::none_of(model.tensors, is_of_base, name);
}

}  // namespace graftfs
