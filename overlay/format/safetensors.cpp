#include <re2/re2.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/buffer.h"
#include "base/error.h"
#include "base/text.h"
#include "overlay/format/format.h"
#include "overlay/format/training.h"
#include "overlay/source/file_names.h"
#include "overlay/tensor/tensor.h"

namespace graftfs {
namespace {

constexpr uint64_t kMaxIndexBytes = 512 * kMiB;
constexpr size_t kMaxShards = 20'000;

bool is_secondary_weights(std::string_view name) {
  return name.starts_with("consolidated") || name.starts_with("open_clip_") ||
         name.starts_with(kAdapterStem) || name.ends_with(kMlxAdapterFile);
}

// A download may hold a model twice, as in model.safetensors and model.fp16.safetensors. Loaders
// take the plain one unless they are told otherwise.
void prefer_plain_to_variants(std::vector<std::string>& shards) {
  static const RE2 form(R"((model|diffusion_pytorch_model)(-\d+-of-\d+)?)"
                        R"((\.(?:(?:fp|bf)\d+|(?:non_)?ema))?(-\d+-of-\d+)?\.safetensors)");
  std::set<std::string> plain;
  std::string stem, variant;
  const auto parse = [&](const std::string& name) {
    return RE2::FullMatch(name, form, &stem, nullptr, &variant);
  };
  for (const std::string& shard : shards)
    if (parse(shard) && variant.empty()) plain.insert(stem);
  std::erase_if(shards, [&](const std::string& shard) {
    return parse(shard) && !variant.empty() && plain.contains(stem);
  });
}

std::optional<std::string> choose_index(const Folder& folder, std::vector<std::string> indexes) {
  const std::string usual = index_name("model");
  if (std::ranges::find(indexes, usual) != indexes.end()) return usual;
  if (indexes.size() > 1)
    fail("{}: both {} and {} could describe the model", folder.label(), indexes[0], indexes[1]);
  return indexes.empty() ? std::nullopt : std::optional(indexes[0]);
}

void read_index(Folder& folder, WeightFiles& files) {
  const DataPtr data = whole_file_data(folder.open(*files.index));
  if (data->size() > kMaxIndexBytes)
    fail("{}: larger than the limit of {} bytes", data->origin(), kMaxIndexBytes);
  const std::string json = read_all(*data);
  std::map<std::string, uint32_t, std::less<>> numbers;
  auto place = numbers.end();  // Of the last entry's shard, which most entries share.
  with_context(data->origin(), [&] {
    parse_index(json, [&](std::string&& tensor, std::string_view entry) {
      const std::string_view shard = entry.starts_with("./") ? entry.substr(2) : entry;
      if (place == numbers.end() || place->first != shard) place = numbers.find(shard);
      if (place == numbers.end()) {
        if (!is_plain_relative_path(shard))
          fail("the entry '{}' for tensor '{}' leaves the folder", entry, tensor);
        place = numbers.emplace(shard, numbers.size()).first;
      }
      if (numbers.size() > kMaxShards) fail("more than {}", count_of(kMaxShards, "shard"));
      if (files.indexed.size() == kMaxTensors)
        fail("more than {}", count_of(kMaxTensors, "tensor"));
      files.indexed.push_back({std::move(tensor), place->second});
    });
    std::ranges::stable_sort(files.indexed, {}, &IndexEntry::tensor);
    const auto twin = std::ranges::adjacent_find(files.indexed, {}, &IndexEntry::tensor);
    if (twin != files.indexed.end()) fail("tensor '{}' is listed twice", twin->tensor);
  });
  std::vector<uint32_t> sorted_number(numbers.size());
  for (const auto& [shard, number] : numbers) {
    sorted_number[number] = files.shards.size();
    files.shards.push_back(shard);
  }
  for (IndexEntry& entry : files.indexed) entry.shard = sorted_number[entry.shard];
}

// Takes the stem, and any gap, from names such as model-00001-of-00003.safetensors.
void read_shard_names(WeightFiles& files) {
  static const RE2 numbered(R"((.+)-(\d{1,5})-of-(\d{1,5})\.(?:safetensors|bin))");
  std::set<std::string> stems;
  std::map<std::pair<std::string, unsigned>, std::set<unsigned>> series;
  for (const std::string& shard : files.shards) {
    std::string stem;
    if (unsigned number = 0, total = 0; RE2::FullMatch(shard, numbered, &stem, &number, &total)) {
      series[{stem, total}].insert(number);
    } else {
      stem = shard;
    }
    stems.insert(stem.ends_with(kShardEnding) ? Path(stem).stem().native() : stem);
  }
  files.stem = stems.size() == 1 ? *stems.begin() : "model";
  for (const auto& [key, numbers] : series) {
    const auto& [stem, total] = key;
    if (numbers.size() >= total) continue;
    unsigned missing = 1;
    while (numbers.contains(missing)) ++missing;
    files.gap = Path(shard_name(stem, missing, total))
                    .replace_extension(Path(files.shards.front()).extension());
  }
}

std::optional<WeightFiles> detect_safetensors(Folder& folder, Diagnostics& diagnostics) {
  std::vector<std::string> shards = top_level_files(folder, kShardEnding);
  std::vector<std::string> indexes = top_level_files(folder, kIndexEnding);
  if (!is_one_file(folder)) std::erase_if(shards, marks_training_save);
  if (!std::ranges::all_of(shards, is_secondary_weights) ||
      !std::ranges::all_of(indexes, is_secondary_weights)) {
    std::erase_if(shards, is_secondary_weights);
    std::erase_if(indexes, is_secondary_weights);
  }
  prefer_plain_to_variants(shards);

  const auto exists = [&](const auto& name) {
    return std::ranges::binary_search(folder.names(), name);
  };
  // The model that an adapter lies beside may be in PyTorch's format.
  if (shards == std::vector{single_shard_name(kAdapterStem)} && exists(kConfigFile) &&
      (exists("pytorch_model.bin") || exists("pytorch_model.bin.index.json")))
    return std::nullopt;
  // Unless ZeRO stage 3 gathers the weights, Trainer leaves an adapter without tensors beside them.
  constexpr uint64_t kEmptyShardBytes = 48;
  if (shards == std::vector{single_shard_name(kAdapterStem)} && exists("latest") &&
      folder.open_weights(shards[0])->facts().size <= kEmptyShardBytes &&
      find_training_save(folder))
    return std::nullopt;

  WeightFiles files;
  if ((files.index = choose_index(folder, indexes))) {
    read_index(folder, files);
    files.stem = files.index->substr(0, files.index->size() - kIndexEnding.size());
    if (!shards.empty() && std::ranges::none_of(files.shards, exists)) {
      diagnostics.report(
          code::kStaleIndex,
          "{}/{} is stale: none of its shards exist, so the shards beside it are used",
          folder.label(), *files.index);
      files = {.sound = false};
    }
  }
  if (!files.index) {
    files.shards = shards;
    read_shard_names(files);
  }
  if (files.shards.empty()) return std::nullopt;

  // transformers loads this file alone, whatever lies beside it.
  const std::string single = single_shard_name(files.stem);
  if (std::ranges::binary_search(shards, single) && files.shards != std::vector{single}) {
    files.sound = false;
    if (!std::ranges::binary_search(files.shards, single))
      diagnostics.report(code::kStaleIndex, "{}/{} is not in the index, so it is left out",
                         folder.label(), single);
  }
  return files;
}

SafetensorsShard parse_shard(const ModelSource& /*source*/, const SourceFilePtr& file) {
  return read_safetensors_shard(file);
}

Checkpoint read_safetensors(Reading& reading) {
  const auto shards = reading.headers(parse_shard);
  for (size_t i = 0; i < shards.size(); ++i)
    if (shards[i] != nullptr) reading.add(i, shards[i]->shard, shards[i]->tensors);
  return reading.finish();
}

}  // namespace

SafetensorsShard read_safetensors_shard(const SourceFilePtr& file, uint64_t start) {
  const SourceFile::Facts& facts = file->facts();
  const uint64_t size = facts.size - start;
  const std::string first = bytes_at(*file, {start, std::min<uint64_t>(size, 64)});
  Buffer json(with_context(facts.label, [&] { return header_length(bytes_of(first), size); }));
  file->read(start + sizeof(uint64_t), json.bytes());
  const uint64_t data_start = start + sizeof(uint64_t) + json.size();
  Header header = with_context(
      facts.label, [&] { return parse_header(text_of(json.bytes()), facts.size - data_start); });
  const auto shard =
      std::make_shared<Shard>(Shard{file, std::move(header.metadata), header.entries.size()});
  return {shard, Tensor::stored(shard, header.entries, data_start)};
}

void complete_shards(Folder& folder, WeightFiles& files) {
  files.index ? read_index(folder, files) : read_shard_names(files);
}

const Format& safetensors_format() {
  static const Format format{detect_safetensors, read_safetensors};
  return format;
}

}  // namespace graftfs
