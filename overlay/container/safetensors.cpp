#include <re2/re2.h>

#include <algorithm>
#include <unordered_map>

#include "base/parallel.h"
#include "base/text.h"
#include "overlay/container/container.h"
#include "overlay/container/safetensors_shards.h"
#include "overlay/dialect/dialect.h"
#include "overlay/model/layout/diffusion_modules.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

constexpr uint64_t kDefaultShardSize = 5'000'000'000;
constexpr size_t kMaxViewShards = 99'999;

struct WholeShard {
  const Shard* shard;
  PlacedTensors tensors;
};

// transformers refuses metadata that lacks a format.
std::string inherited_format(const Checkpoint& checkpoint) {
  const auto format = checkpoint.metadata.find("format");
  return format == checkpoint.metadata.end() ? "pt" : format->second;
}

// Returns the `format` that the dialect needs if it differs from the source's, and otherwise "".
std::string_view new_format(const Checkpoint& checkpoint) {
  return checkpoint.is_converted ? checkpoint.dialect->shard_format() : "";
}

Metadata composed_metadata(const Checkpoint& checkpoint, const OutputOptions& output) {
  if (output.metadata && output.metadata->empty()) return {};
  Metadata metadata = output.metadata.value_or(checkpoint.metadata);
  const std::string_view format = new_format(checkpoint);
  if (!output.metadata || !metadata.contains("format"))
    metadata["format"] = format.empty() ? inherited_format(checkpoint) : format;
  return metadata;
}

bool may_show_whole(const Shard& shard, const Checkpoint& checkpoint, const OutputOptions& output) {
  if (output.shard_size && shard.file->facts().size > *output.shard_size && shard.tensor_count > 1)
    return false;
  if (output.metadata) return shard.metadata == composed_metadata(checkpoint, output);
  const auto format = shard.metadata.find("format");
  return new_format(checkpoint).empty() ||
         (format != shard.metadata.end() && format->second == new_format(checkpoint));
}

// Moves the tensors of each shard that survives unchanged out of `tensors`.
std::vector<WholeShard> take_whole_shards(std::vector<SharedTensor>& tensors,
                                          const Checkpoint& checkpoint, const OutputOptions& output,
                                          TensorPool& pool) {
  const auto home = [](const SharedTensor& entry) {
    return entry->tensor.shard_holding(entry->name);
  };
  std::unordered_map<const Shard*, size_t> survivors;
  for (const SharedTensor& entry : tensors)
    if (const Shard* shard = home(entry)) ++survivors[shard];
  std::erase_if(survivors, [&](const auto& count) {
    const auto& [shard, surviving] = count;
    return surviving != shard->tensor_count || !may_show_whole(*shard, checkpoint, output);
  });
  if (survivors.empty()) return {};
  std::vector<SharedTensor> kept =
      take_if(tensors, [&](const SharedTensor& entry) { return survivors.contains(home(entry)); });
  sort_by_source(kept);
  std::vector<WholeShard> whole;
  for (auto first = kept.begin(); first != kept.end();) {
    const Shard* shard = home(*first);
    const uint64_t start = (*first)->tensor.data()->as_span()->offset;
    const auto last = std::find_if(first, kept.end(), [&](auto& e) { return home(e) != shard; });
    whole.push_back({shard, pool.share(place_tensors(start, {first, last}))});
    first = last;
  }
  return whole;
}

bool shows_source_as_stored(const Checkpoint& checkpoint, const OutputOptions& output,
                            const std::vector<WholeShard>& whole) {
  const StoredWeights* stored = checkpoint.stored.get();
  if (stored == nullptr || !stored->sound || (output.always_index && !stored->index) ||
      (output.one_file && (stored->index || stored->shards.size() > 1)) ||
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
    files.push_back(
        whole_shard_file(shard->file->facts().name, *shard,
                         shard->tensor_count > 0 ? std::move(next++->tensors) : PlacedTensors()));
  }
  if (stored.index)
    files.push_back(plain_file(*stored.index, whole_file_data(stored.folder->open(*stored.index))));
  return files;
}

std::vector<ViewFilePtr> numbered_files(std::string_view stem, const OutputOptions& output,
                                        std::vector<WholeShard> whole,
                                        std::vector<FileContents> composed) {
  const size_t total = whole.size() + composed.size();
  if (total > kMaxViewShards)
    fail("the view would have over {}; raise shard_size", count_of(kMaxViewShards, "shard"));
  std::vector<ViewFilePtr> files(total);
  parallel_for(total, output.threads, [&](size_t at) {
    std::string name = total == 1 ? single_shard_name(stem) : shard_name(stem, at + 1, total);
    files[at] =
        at < whole.size()
            ? whole_shard_file(std::move(name), *whole[at].shard, std::move(whole[at].tensors))
            : tensor_file(std::move(name), std::move(composed[at - whole.size()]));
  });
  if (total > 1 || (total == 1 && output.always_index))
    files.push_back(plain_file(index_name(stem), index_text(files, output.threads)));
  return files;
}

// Whether the model is for a library that reads no index, as timm and open_clip are.
bool has_foreign_config(const Checkpoint& checkpoint) {
  static const RE2 other_config(R"(([^/]*config|h?params|modules)\.(json|ya?ml))");
  static const RE2 of_transformers(R"((tokenizer|generation|adapter|mergekit|.*processor)_.*)");
  Json config = checkpoint.try_read_json();
  if (config.contains("pretrained_cfg") || checkpoint.files.contains("open_clip_config.json"))
    return true;
  for (const char* key : {"model_type", "architectures", "_class_name"})
    if (config.contains(key)) return false;
  for (const char* key : {"quantization", "quantization_config"}) config.erase(key);
  return !config.empty() || std::ranges::any_of(checkpoint.files, [](const auto& file) {
    return file.first != kConfigFile && RE2::FullMatch(file.first, other_config) &&
           !RE2::FullMatch(file.first, of_transformers);
  });
}

bool needs_one_file(const std::vector<SharedTensor>& tensors, const Checkpoint& checkpoint,
                    const OutputOptions& output) {
  // PEFT loads an adapter from one file only.
  if (output.one_file || output.stem.value_or(checkpoint.stem) == kAdapterStem) return true;
  const StoredWeights* stored = checkpoint.stored.get();
  if (output.shard_size || output.always_index || stored == nullptr || stored->index ||
      stored->shards.size() > 1)
    return false;
  const auto is_original = [](const SharedTensor& each) {
    return is_of_original_denoiser(each->name);
  };
  return has_foreign_config(checkpoint) ||
         (!checkpoint.files.contains(kConfigFile) && std::ranges::any_of(tensors, is_original));
}

WeightLayout lay_out_safetensors(std::vector<SharedTensor> tensors, const Checkpoint& checkpoint,
                                 const OutputOptions& output, TensorPool& pool) {
  const std::string stem = output.stem.value_or(checkpoint.stem);
  const bool one_file = needs_one_file(tensors, checkpoint, output);
  std::vector<SharedTensor> all;
  if (one_file) all = tensors;
  std::vector<WholeShard> whole = take_whole_shards(tensors, checkpoint, output, pool);
  if (tensors.empty() && shows_source_as_stored(checkpoint, output, whole))
    return {stored_files(*checkpoint.stored, std::move(whole)), true};

  const Metadata metadata = composed_metadata(checkpoint, output);
  std::vector<FileContents> composed;
  if (!one_file) {
    composed = compose_shards(std::move(tensors), metadata,
                              output.shard_size.value_or(kDefaultShardSize), output.threads, pool);
  } else if (whole.size() > 1 || !tensors.empty()) {
    whole.clear();
    composed.push_back(compose_single(std::move(all), metadata, pool));
  }
  return {numbered_files(stem, output, std::move(whole), std::move(composed))};
}

}  // namespace

const Container kSafetensors{"safetensors", "safetensors", lay_out_safetensors};

}  // namespace graftfs
