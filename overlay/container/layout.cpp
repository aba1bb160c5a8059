#include "overlay/container/layout.h"

#include <algorithm>
#include <unordered_map>

#include "base/json_string.h"
#include "base/text.h"
#include "overlay/container/compose.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

constexpr uint64_t kDefaultShardSize = 5'000'000'000;
constexpr size_t kMaxViewShards = 99'999;

struct WholeShard {
  const Shard* shard;
  std::vector<NamedTensor> tensors;
};

Metadata composed_metadata(const Checkpoint& checkpoint, const OutputOptions& output) {
  if (output.metadata && output.metadata->empty()) return {};
  Metadata metadata = output.metadata.value_or(checkpoint.metadata);
  if (checkpoint.required_format && !output.metadata)
    metadata["format"] = *checkpoint.required_format;
  // transformers refuses metadata that lacks a format.
  const auto inherited = checkpoint.metadata.find("format");
  metadata.try_emplace("format",
                       checkpoint.required_format.value_or(
                           inherited == checkpoint.metadata.end() ? "pt" : inherited->second));
  return metadata;
}

bool may_show_whole(const Shard& shard, const Checkpoint& checkpoint, const OutputOptions& output) {
  if (output.shard_size && shard.file->facts().size > *output.shard_size && shard.tensor_count > 1)
    return false;
  if (output.metadata) return shard.metadata == composed_metadata(checkpoint, output);
  const auto format = shard.metadata.find("format");
  return !checkpoint.required_format ||
         (format != shard.metadata.end() && format->second == *checkpoint.required_format);
}

// Moves the tensors of each shard that survives unchanged out of `tensors`.
std::vector<WholeShard> take_whole_shards(std::vector<NamedTensor>& tensors,
                                          const Checkpoint& checkpoint,
                                          const OutputOptions& output) {
  const auto home = [](const NamedTensor& entry) { return entry.tensor.shard_holding(entry.name); };
  std::unordered_map<const Shard*, size_t> survivors;
  for (const NamedTensor& entry : tensors) ++survivors[home(entry)];
  std::erase_if(survivors, [&](const auto& count) {
    const auto& [shard, surviving] = count;
    return shard == nullptr || surviving != shard->tensor_count ||
           !may_show_whole(*shard, checkpoint, output);
  });
  std::vector<NamedTensor> kept =
      take_if(tensors, [&](const NamedTensor& entry) { return survivors.contains(home(entry)); });
  sort_by_source(kept);
  std::vector<WholeShard> whole;
  for (NamedTensor& entry : kept) {
    if (whole.empty() || whole.back().shard != home(entry)) whole.push_back({home(entry), {}});
    whole.back().tensors.push_back(std::move(entry));
  }
  return whole;
}

bool shows_source_as_stored(const Checkpoint& checkpoint, const OutputOptions& output,
                            const std::vector<WholeShard>& whole) {
  const StoredWeights* stored = checkpoint.stored.get();
  if (stored == nullptr || !stored->sound || (output.always_index && !stored->index) ||
      output.stem.value_or(checkpoint.stem) != checkpoint.stem) {
    return false;
  }
  std::vector<const Shard*> shown, original;
  for (const WholeShard& entry : whole) shown.push_back(entry.shard);
  for (const auto& shard : stored->shards)
    if (shard->tensor_count > 0) original.push_back(shard.get());
  return shown == original;
}

std::vector<ViewFilePtr> stored_files(const StoredWeights& stored, std::vector<WholeShard> whole) {
  std::vector<ViewFilePtr> files;
  auto next = whole.begin();
  for (const auto& shard : stored.shards) {
    files.push_back(whole_shard_file(
        shard->file->facts().name, *shard,
        shard->tensor_count > 0 ? std::move(next++->tensors) : std::vector<NamedTensor>()));
  }
  if (stored.index)
    files.push_back(plain_file(*stored.index, whole_file_data(stored.folder->open(*stored.index))));
  return files;
}

ViewFilePtr index_file(std::string_view stem, const std::vector<ViewFilePtr>& shards) {
  std::vector<std::pair<std::string_view, const ViewFile*>> homes;
  size_t count = 0;
  for (const ViewFilePtr& shard : shards) count += shard->tensors.size();
  homes.reserve(count);
  uint64_t total_size = 0, text_size = 100;
  mode_t mode = 0444;
  for (const ViewFilePtr& shard : shards) {
    for (const NamedTensor& entry : shard->tensors) {
      homes.emplace_back(entry.name, shard.get());
      text_size += entry.name.size() + shard->path.size() + 12;
    }
    total_size += shard->size - shard->data_start;
    mode &= shard->mode;
  }
  std::ranges::sort(homes);
  std::string text = fmt::format(
      "{{\n  \"metadata\": {{\n    \"total_size\": {}\n  }},\n  \"weight_map\": {{", total_size);
  text.reserve(text_size);
  for (const auto& [tensor, shard] : homes) {
    text += text.ends_with('{') ? "\n    " : ",\n    ";
    append_json_string(text, tensor);
    text += ": ";
    append_json_string(text, shard->path);
  }
  text += "\n  }\n}\n";
  return plain_file(index_name(stem), inline_data(std::move(text), mode));
}

std::vector<ViewFilePtr> numbered_files(std::string_view stem, const OutputOptions& output,
                                        std::vector<WholeShard> whole,
                                        std::vector<ComposedShard> composed) {
  const size_t total = whole.size() + composed.size();
  if (total > kMaxViewShards)
    fail("the view would have over {}; raise shard_size", count_of(kMaxViewShards, "shard"));
  std::vector<ViewFilePtr> files;
  const auto next_name = [&] {
    return total == 1 ? single_shard_name(stem) : shard_name(stem, files.size() + 1, total);
  };
  for (WholeShard& entry : whole)
    files.push_back(whole_shard_file(next_name(), *entry.shard, std::move(entry.tensors)));
  for (ComposedShard& shard : composed)
    files.push_back(tensor_file(next_name(), std::move(shard.header), std::move(shard.tensors)));
  if (total > 1 || (total == 1 && output.always_index)) files.push_back(index_file(stem, files));
  return files;
}

struct WeightLayout {
  std::vector<ViewFilePtr> files;
  bool as_stored = false;
};

WeightLayout lay_out_weights(const Checkpoint& checkpoint, const OutputOptions& output,
                             std::string_view stem) {
  std::vector<NamedTensor> tensors = stored_tensors(checkpoint.tensors);
  if (output.npy) {
    std::vector<ViewFilePtr> files;
    files.reserve(tensors.size());
    for (const NamedTensor& entry : tensors) files.push_back(npy_file(npy_name(entry.name), entry));
    return {files};
  }
  std::vector<WholeShard> whole = take_whole_shards(tensors, checkpoint, output);
  if (tensors.empty() && shows_source_as_stored(checkpoint, output, whole))
    return {stored_files(*checkpoint.stored, std::move(whole)), true};

  const Metadata metadata = composed_metadata(checkpoint, output);
  std::vector<ComposedShard> composed;
  if (stem != kAdapterStem) {
    composed =
        compose_shards(std::move(tensors), metadata, output.shard_size.value_or(kDefaultShardSize));
  } else if (whole.size() > 1 || !tensors.empty()) {
    // PEFT loads an adapter from one file only.
    whole.clear();
    composed.push_back(compose_single(stored_tensors(checkpoint.tensors), metadata));
  }
  return {numbered_files(stem, output, std::move(whole), std::move(composed))};
}

}  // namespace

Layout lay_out(const Checkpoint& checkpoint, const OutputOptions& output) {
  const std::string stem = output.stem.value_or(checkpoint.stem);
  WeightLayout weights = lay_out_weights(checkpoint, output, stem);
  Layout layout{std::move(weights.files), {}};
  for (const auto& [name, file] : checkpoint.files) {
    const bool belongs =
        file.content ||
        (name == kAdapterConfigFile && (stem == kAdapterStem || checkpoint.tensors.empty())) ||
        (weights.as_stored && file.folder == checkpoint.stored->folder);
    if (belongs || !stands_for_weights(name)) {
      layout.files.push_back(plain_file(name, file.open(name)));
    } else {
      layout.hidden.push_back(name);
    }
  }
  std::ranges::sort(
      layout.files, {}, [](const ViewFilePtr& file) -> auto& { return file->path; });
  return layout;
}

}  // namespace graftfs
