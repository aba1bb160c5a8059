#include "overlay/model/lora/own_adapters.h"

#include <algorithm>

#include "overlay/source/file_names.h"

namespace graftfs {

bool OwnAdapter::is_of_mlx() const { return weights.ends_with(kMlxAdapterFile); }

std::vector<OwnAdapter> own_adapters(const Checkpoint& model) {
  std::vector<OwnAdapter> found;
  if (!model.stored || is_named_as_adapter(model)) return found;
  for (const auto& entry : model.files) {
    const std::string folder = entry.first.substr(0, entry.first.rfind('/') + 1);
    if (std::string_view(entry.first).substr(folder.size()) != kAdapterConfigFile) continue;
    for (const std::string_view name : kAdapterWeightFiles) {
      const auto file = model.files.find(folder + std::string(name));
      if (file == model.files.end() || file->second.folder != model.stored->folder) continue;
      std::string source = fmt::format("{}/{}", model.stored->folder->label(), folder);
      source.pop_back();
      found.push_back({folder, file->first, std::move(source)});
      break;
    }
  }
  return found;
}

std::optional<Digest> adapter_identity(const Checkpoint& adapter) {
  if (!adapter.stored) return std::nullopt;
  Folder& folder = *adapter.stored->folder;
  for (const std::string_view name : kAdapterWeightFiles)
    if (std::ranges::binary_search(folder.names(), name))
      return whole_file_data(folder.open(std::string(name)))->traits().digest;
  return std::nullopt;
}

void forget_adapter(Checkpoint& model, const OwnAdapter& adapter) {
  model.files.erase(adapter.folder + std::string(kAdapterConfigFile));
  for (const std::string_view name : kAdapterWeightFiles)
    model.files.erase(adapter.folder + std::string(name));
}

void outgrow_other_adapters(Checkpoint& model, std::string_view why, bool keeps_those_of_mlx,
                            Diagnostics& diagnostics) {
  const bool is_settled = model.adapters.is_chosen || model.adapters.merged_unasked;
  for (const OwnAdapter& own : own_adapters(model)) {
    if (own.is_loaded() || (keeps_those_of_mlx && own.is_of_mlx())) continue;
    // A trainer's checkpoints are earlier states of the model at the top.
    if (is_settled || describes_training(own.weights))
      diagnostics.report(code::kStepNote, "the adapter {} is not merged", own.source);
    else
      model.adapters.unfit.emplace(own.folder, why);
  }
}

void check_own_adapters(const Checkpoint& model, Diagnostics& diagnostics) {
  for (const OwnAdapter& adapter : own_adapters(model)) {
    const auto why = model.adapters.unfit.find(adapter.folder);
    if (why == model.adapters.unfit.end()) continue;
    diagnostics.report(code::kUnmergedAdapter,
                       "{0} holds an adapter that would be lost, since {1}; merge it first, with "
                       "`--lora {0}` or a `lora` step, or if the weights have it already, leave it "
                       "out with `files: {{drop: \"{2}adapter*\"}}`",
                       adapter.source, why->second, adapter.folder);
  }
}

}  // namespace graftfs
