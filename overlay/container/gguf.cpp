#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "codec/gguf.h"
#include "overlay/container/container.h"
#include "overlay/container/gguf_order.h"
#include "overlay/container/safetensors_shards.h"
#include "overlay/dialect/gguf/gguf_model.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// Whether the keys and tensors are those of the source's files.
bool is_stored_gguf(const std::vector<SharedTensor>& tensors, const Checkpoint& checkpoint) {
  const StoredWeights* stored = checkpoint.stored.get();
  const auto* header = stored != nullptr ? std::any_cast<GgufModel>(&stored->header) : nullptr;
  if (header == nullptr || header->keys != gguf_of(checkpoint).keys) return false;
  std::map<const Shard*, size_t> held;
  for (const SharedTensor& entry : tensors) ++held[entry->tensor.shard_holding(entry->name)];
  size_t total = 0;
  for (const auto& shard : stored->shards) {
    if (held[shard.get()] != shard->tensor_count) return false;
    total += shard->tensor_count;
  }
  return total == tensors.size();
}

PlacedTensors placed_as_stored(const std::vector<SharedTensor>& tensors, TensorPool& pool) {
  std::vector<PlacedTensor> placed;
  placed.reserve(tensors.size());
  for (const SharedTensor& entry : tensors)
    placed.push_back({entry, entry->tensor.data()->as_span()->offset});
  std::ranges::sort(placed, {},
                    [](const PlacedTensor& entry) { return std::pair(entry.offset, entry.end()); });
  return pool.share(std::move(placed));
}

DataPtr header_data(const GgufKeys& keys, const std::vector<HeaderEntry>& entries, mode_t mode) {
  std::vector<DataPtr> parts;
  for (auto& part : write_gguf(keys, entries)) parts.push_back(inline_data(std::move(part), mode));
  DataPtr header = join(parts);
  if (header->size() > kMaxHeaderBytes)
    fail("the header would be over the limit of {} bytes", kMaxHeaderBytes);
  return header;
}

// Pads the header with a dummy key, so that it ends at `start` modulo the page size.
DataPtr padded_header(GgufModel gguf, const std::vector<HeaderEntry>& entries,
                      std::optional<uint64_t> start) {
  const auto with_padding = [&](uint64_t length) {
    gguf.keys.insert_or_assign(std::string(kPaddingKey),
                               GgufValue(GgufType::String, std::string(length, ' ')));
    return header_data(gguf.keys, entries, gguf.mode);
  };
  return start ? with_padding((*start - with_padding(0)->size()) % kPageBytes)
               : header_data(gguf.keys, entries, gguf.mode);
}

FileContents composed_file(std::vector<SharedTensor> tensors, const GgufModel& gguf,
                           TensorPool& pool) {
  const uint64_t alignment = gguf_alignment(gguf.keys);
  uint64_t computed = 0, copied = 0;
  for (const SharedTensor& entry : tensors)
    (entry->tensor.data()->traits().computed ? computed : copied) += entry->tensor.data()->size();
  // A few copies, such as norms, must not keep a quantized file from being passed through.
  const bool caches_copies = copied < computed / 8;

  GgufOrder order = order_for_sharing(std::move(tensors), alignment);
  std::vector<HeaderEntry> entries;
  uint64_t size = 0;
  for (const SharedTensor& entry : order.tensors) {
    const Tensor& tensor = entry->tensor;
    entries.push_back(
        {entry->name, tensor.dtype(), tensor.shape(), size, size + tensor.data()->size()});
    if ((size = round_up(entries.back().end, alignment)) > kMaxBytes)
      fail("the file would be over the limit of 1 PiB");
  }
  DataPtr header = padded_header(gguf, entries, order.start);
  const uint64_t data_start = round_up(header->size(), alignment);
  std::vector<PlacedTensor> placed;
  placed.reserve(entries.size());
  for (size_t i = 0; i < entries.size(); ++i)
    placed.push_back({std::move(order.tensors[i]), data_start + entries[i].begin});
  return {std::move(header), pool.share(std::move(placed)), data_start + size, caches_copies};
}

std::string gguf_file_name(std::string_view stem, size_t number, size_t count) {
  return count == 1 ? fmt::format("{}{}", stem, kGgufEnding)
                    : fmt::format("{}-{:05}-of-{:05}{}", stem, number + 1, count, kGgufEnding);
}

std::vector<ViewFilePtr> stored_gguf_files(const std::vector<SharedTensor>& tensors,
                                           const StoredWeights& stored, std::string_view stem,
                                           TensorPool& pool) {
  std::map<const Shard*, std::vector<SharedTensor>> held;
  for (const SharedTensor& entry : tensors)
    held[entry->tensor.shard_holding(entry->name)].push_back(entry);
  std::vector<ViewFilePtr> files;
  for (const auto& shard : stored.shards)
    files.push_back(whole_shard_file(gguf_file_name(stem, files.size(), stored.shards.size()),
                                     *shard, placed_as_stored(held[shard.get()], pool)));
  return files;
}

// Only the first part has the model's keys, but each has its own alignment.
GgufModel header_of_part(const GgufModel& gguf, size_t number, size_t count, size_t tensors) {
  GgufModel part{{}, gguf.mode};
  for (const auto& key : gguf.keys)
    if (number == 0 || key.first == "general.alignment") part.keys.insert(key);
  part.keys.insert_or_assign("split.no", GgufValue(GgufType::U16, number));
  part.keys.insert_or_assign("split.count", GgufValue(GgufType::U16, count));
  part.keys.insert_or_assign("split.tensors.count", GgufValue(GgufType::I32, tensors));
  return part;
}

// No part is over `limit`, header included, unless one tensor or the model's keys alone are. The
// first part may hold only keys.
std::vector<std::vector<SharedTensor>> cut_into_parts(std::vector<SharedTensor> tensors,
                                                      const GgufModel& gguf, uint64_t limit) {
  constexpr uint64_t kMostEntryBytes = 24 + kMaxGgufNameBytes + 8 * kMaxGgufRank;
  const uint64_t alignment = gguf_alignment(gguf.keys);
  const auto overhead = [&](size_t number) {
    const uint64_t keys =
        header_data(header_of_part(gguf, number, 0, 0).keys, {}, gguf.mode)->size();
    // In a smaller part, a tensor that is worth a filler key is alone.
    return keys + alignment + (limit > kLeastSharedBytes ? kPageBytes + kMostEntryBytes : 0);
  };
  sort_for_gguf(tensors);
  std::vector<std::vector<SharedTensor>> parts(1);
  const uint64_t later_overhead = overhead(1);
  uint64_t size = overhead(0);
  for (SharedTensor& entry : tensors) {
    const uint64_t bytes = kMostEntryBytes + round_up(entry->tensor.data()->size(), alignment);
    if (size + bytes > limit) {
      parts.emplace_back();
      size = later_overhead;
    }
    parts.back().push_back(std::move(entry));
    size += bytes;
  }
  if (parts.size() > UINT16_MAX)
    fail("the view would have over {}; raise shard_size", count_of(UINT16_MAX, "part"));
  return parts;
}

std::vector<ViewFilePtr> split_gguf_files(std::vector<SharedTensor> tensors, const GgufModel& gguf,
                                          std::string_view stem, uint64_t limit, TensorPool& pool) {
  const size_t total = tensors.size();
  auto parts = cut_into_parts(std::move(tensors), gguf, limit);
  std::vector<ViewFilePtr> files;
  files.reserve(parts.size());
  for (size_t number = 0; number < parts.size(); ++number) {
    const GgufModel header = header_of_part(gguf, number, parts.size(), total);
    files.push_back(tensor_file(gguf_file_name(stem, number, parts.size()),
                                composed_file(std::move(parts[number]), header, pool)));
  }
  return files;
}

WeightLayout lay_out_gguf(std::vector<SharedTensor> tensors, const Checkpoint& checkpoint,
                          const OutputOptions& output, TensorPool& pool) {
  if (output.always_index) fail("GGUF has no index, so it takes no `index: always`");
  const GgufModel& gguf = gguf_of(checkpoint);
  const std::string stem = output.stem.value_or(gguf.is_projector() ? "mmproj" : "model");
  std::vector<ViewFilePtr> stored;
  if (is_stored_gguf(tensors, checkpoint))
    stored = stored_gguf_files(tensors, *checkpoint.stored, stem, pool);
  const ViewFilePtr whole = stored.size() == 1 ? stored.front()
                                               : tensor_file(gguf_file_name(stem, 0, 1),
                                                             composed_file(tensors, gguf, pool));
  // llama.cpp reads a projector from one file.
  const uint64_t limit = output.shard_size.value_or(whole->size);
  if (whole->size <= limit || output.one_file || gguf.is_projector() || tensors.empty())
    return {{whole}};
  const auto fits = [&](const ViewFilePtr& part) {
    return part->size <= limit || part->tensors.size() <= 1;
  };
  if (stored.size() > 1 && std::ranges::all_of(stored, fits)) return {std::move(stored)};
  return {split_gguf_files(std::move(tensors), gguf, stem, limit, pool)};
}

std::string_view unquantized_scheme(const Checkpoint& model) {
  const auto is_f16 = [](const auto& entry) { return entry.second.dtype() == Dtype::F16; };
  return std::ranges::any_of(model.tensors, is_f16) ? "gguf-f16" : "gguf-bf16";
}

}  // namespace

const Container kGguf{"gguf", "gguf", lay_out_gguf, kGgufEnding, unquantized_scheme};

}  // namespace graftfs
