#include "overlay/format/checkpoint_reader.h"

#include <algorithm>
#include <unordered_set>

#include "base/parallel.h"
#include "base/text.h"
#include "overlay/format/gguf_files.h"
#include "overlay/model/quant/stored_weights.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

constexpr unsigned kRemoteHeaderThreads = 8;

std::string_view before_last(std::string_view name, char separator) {
  return name.substr(0, name.rfind(separator));
}

// A quantized weight answers to a name that the index may lack, and its scales may lie in
// another shard, so a wanted tensor brings its whole module.
std::vector<bool> wanted_shards(const WeightFiles& files, const LoadRequest& request) {
  std::unordered_set<std::string_view> modules;
  for (const IndexEntry& entry : files.indexed) {
    const std::string_view module = before_last(entry.tensor, '.');
    const std::string_view last = std::string_view(entry.tensor).substr(module.size());
    if (request.wanted(entry.tensor) ||
        (last.starts_with(".weight_") && request.wanted(std::string(module) + ".weight")) ||
        (last.ends_with("_blocks") && request.wanted(before_last(entry.tensor, '_')))) {
      modules.insert(module);
    }
  }
  std::vector<bool> wanted(files.shards.size());
  for (const IndexEntry& entry : files.indexed)
    if (modules.contains(before_last(entry.tensor, '.'))) wanted[entry.shard] = true;
  return wanted;
}

// Decides which shard gives each tensor.
class TensorGatherer {
 public:
  TensorGatherer(const Folder& folder, const WeightFiles& files,
                 const std::vector<const CheckpointReader::Outcome*>& outcomes)
      : folder_(folder), files_(files), outcomes_(outcomes) {
    for (uint32_t shard = 0; shard < outcomes.size(); ++shard) {
      if (outcomes[shard] == nullptr) continue;
      if (!files.index && !outcomes[shard]->error.empty()) throw Error(outcomes[shard]->error);
      for (const Tensor& tensor : outcomes[shard]->contents.tensors)
        found_.push_back({tensor.stored_name(), &tensor, shard});
      for (const NamedTensor& made : outcomes[shard]->contents.made)
        found_.push_back({made.name, &made.tensor, shard});
    }
    if (found_.size() > kMaxTensors)
      fail("{}: more than {}", folder.label(), count_of(kMaxTensors, "tensor"));
    std::ranges::stable_sort(found_, {}, &Found::name);
  }

  // Walks the index and the headers together, in name order.
  Tensors gather() {
    Tensors tensors;
    auto listed = files_.indexed.begin();
    for (auto first = found_.begin(); first != found_.end() || listed != files_.indexed.end();) {
      const bool is_listed = listed != files_.indexed.end() &&
                             (first == found_.end() || listed->tensor <= first->name);
      const std::string_view name = is_listed ? listed->tensor : first->name;
      const auto last = std::find_if(first, found_.end(), [&](auto& f) { return f.name != name; });
      const std::span<const Found> holders(first, last);
      tensors.emplace_hint(
          tensors.end(), name,
          is_listed ? indexed_tensor(*listed++, holders) : unindexed_tensor(holders));
      first = last;
    }
    return tensors;
  }

  bool sound = true;
  std::vector<std::string> misfiled;  // Where the index omits them, or names another shard.

 private:
  struct Found {
    std::string_view name;
    const Tensor* tensor;
    uint32_t shard;
  };

  Tensor indexed_tensor(const IndexEntry& entry, std::span<const Found> holders) {
    sound &= holders.size() == 1;
    const auto chosen = std::ranges::find(holders, entry.shard, &Found::shard);
    if (chosen != holders.end()) return *chosen->tensor;
    sound = false;
    const CheckpointReader::Outcome* outcome = outcomes_[entry.shard];
    if (outcome != nullptr && !outcome->error.empty())
      return Tensor::absent(
          fmt::format("{} (needed for tensor '{}')", outcome->error, entry.tensor));
    if (outcome != nullptr && !holders.empty()) return unindexed_tensor(holders);
    return Tensor::absent(fmt::format("{}/{}: the index puts tensor '{}' here, but {}",
                                      folder_.label(), files_.shards[entry.shard], entry.tensor,
                                      outcome != nullptr ? "no header has it" : "it was not read"));
  }

  Tensor unindexed_tensor(std::span<const Found> holders) {
    if (holders.size() > 1) {
      fail("{}: tensor '{}' is in both {} and {}, and no index says which to use", folder_.label(),
           holders[0].name, files_.shards[holders[0].shard], files_.shards[holders[1].shard]);
    }
    if (files_.index) {
      sound = false;
      misfiled.emplace_back(holders[0].name);
    }
    return *holders[0].tensor;
  }

  const Folder& folder_;
  const WeightFiles& files_;
  const std::vector<const CheckpointReader::Outcome*>& outcomes_;
  std::vector<Found> found_;
};

}  // namespace

std::vector<const CheckpointReader::Outcome*> CheckpointReader::read_shards(
    Folder& folder, const WeightFiles& files, const std::vector<bool>& wanted) {
  const std::vector<std::string>& names = files.shards;
  std::vector<const Outcome*> outcomes(names.size());
  std::vector<std::pair<const std::string*, Outcome*>> unread;
  for (size_t i = 0; i < names.size(); ++i) {
    if (!wanted[i]) continue;
    const auto [place, is_new] = outcomes_.try_emplace({&folder, names[i]});
    outcomes[i] = &place->second;
    if (is_new) unread.emplace_back(&names[i], &place->second);
  }
  parallel_for(unread.size(), folder.is_remote() ? kRemoteHeaderThreads : threads_, [&](size_t i) {
    try {
      unread[i].second->contents =
          files.container->read(folder, folder.open_weights(*unread[i].first));
    } catch (const OutOfDescriptors&) {
      throw;
    } catch (const Error& error) {
      // It matters only to a view that needs one of its tensors.
      unread[i].second->error = error.what();
    }
  });
  return outcomes;
}

Checkpoint CheckpointReader::read(const FolderPtr& folder, const LoadRequest& request,
                                  std::vector<std::string>& warnings) {
  if (!remembers_ || request.kind != LoadRequest::Kind::Model || request.wanted)
    return read_anew(folder, request, warnings);
  if (last_.folder != folder) {
    last_ = {};
    last_.checkpoint = read_anew(folder, request, last_.warnings);
    last_.folder = folder;
  }
  warnings.insert(warnings.end(), last_.warnings.begin(), last_.warnings.end());
  return last_.checkpoint;
}

Checkpoint CheckpointReader::read_anew(const FolderPtr& folder, const LoadRequest& request,
                                       std::vector<std::string>& warnings) {
  Checkpoint checkpoint;
  for (const std::string& name : folder->names())
    if (!is_reserved_path(name)) checkpoint.files[name] = {folder, nullptr};
  if (request.kind == LoadRequest::Kind::FilesOnly) return checkpoint;

  const bool is_adapter = request.kind == LoadRequest::Kind::Adapter;
  const WeightFiles files = is_adapter ? find_adapter_file(*folder) : find_model_files(*folder);
  if (files.gap && !request.wanted && folder->names().size() > 1)
    fail("{}/{}: the file is missing", folder->label(), *files.gap);
  warnings.insert(warnings.end(), files.warnings.begin(), files.warnings.end());

  const bool in_part = folder->is_remote() && files.index && request.wanted;
  const auto outcomes =
      read_shards(*folder, files,
                  in_part ? wanted_shards(files, request) : std::vector(files.shards.size(), true));
  TensorGatherer gatherer(*folder, files, outcomes);
  checkpoint.tensors = gatherer.gather();
  if (!gatherer.misfiled.empty()) {
    warnings.push_back(fmt::format(
        "{}/{} omits or misplaces {} of its shards, such as '{}'; kept", folder->label(),
        *files.index, count_of(gatherer.misfiled.size(), "tensor"), gatherer.misfiled[0]));
  }

  StoredWeights stored{folder, {}, files.index, files.sound && gatherer.sound};
  for (const Outcome* outcome : outcomes) {
    if (outcome == nullptr) continue;
    if (outcome->contents.shard) stored.shards.push_back(outcome->contents.shard);
    if (!outcome->contents.warning.empty()) warnings.push_back(outcome->contents.warning);
  }
  for (const std::string& shard : files.shards) checkpoint.files.erase(shard);
  if (files.index) checkpoint.files.erase(*files.index);
  if (!stored.shards.empty()) checkpoint.metadata = stored.shards.front()->metadata;
  if (is_valid_stem(files.stem)) checkpoint.stem = files.stem;
  if (files.container == &kGguf) {
    std::vector<const ShardContents*> parts(outcomes.size());
    std::ranges::transform(outcomes, parts.begin(),
                           [](const Outcome* outcome) { return &outcome->contents; });
    checkpoint.gguf = join_gguf_parts(parts);
    stored.gguf_keys = checkpoint.gguf->keys;
    // Any that remain, such as an mmproj, are reported as hidden.
    std::erase_if(checkpoint.files,
                  [](const auto& file) { return !file.first.ends_with(kGgufEnding); });
  }
  checkpoint.stored = std::make_shared<StoredWeights>(std::move(stored));
  if (!is_adapter && !checkpoint.gguf) group_quantized(checkpoint);
  return checkpoint;
}

}  // namespace graftfs
