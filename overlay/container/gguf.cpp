#include <algorithm>

#include "base/error.h"
#include "codec/gguf.h"
#include "overlay/container/container.h"
#include "overlay/container/gguf_order.h"
#include "overlay/dialect/gguf/gguf_model.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// Returns the source's only file if its keys and tensors are unchanged, and otherwise null.
const Shard* unchanged_file(const std::vector<SharedTensor>& tensors,
                            const Checkpoint& checkpoint) {
  const StoredWeights* stored = checkpoint.stored.get();
  if (stored == nullptr || stored->shards.size() != 1 ||
      std::any_cast<const GgufModel&>(stored->header).keys != gguf_of(checkpoint).keys)
    return nullptr;
  const Shard* shard = stored->shards.front().get();
  const auto is_home = [&](const SharedTensor& entry) {
    return entry->tensor.shard_holding(entry->name) == shard;
  };
  return tensors.size() == shard->tensor_count && std::ranges::all_of(tensors, is_home) ? shard
                                                                                        : nullptr;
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

WeightLayout lay_out_gguf(std::vector<SharedTensor> tensors, const Checkpoint& checkpoint,
                          const OutputOptions& output, TensorPool& pool) {
  if (output.shard_size || output.always_index)
    fail("a GGUF view is one file, so it takes no `shard_size` or `index`");
  std::string path = output.stem.value_or("model") + std::string(kGgufEnding);
  if (const Shard* shard = unchanged_file(tensors, checkpoint))
    return {{whole_shard_file(std::move(path), *shard, placed_as_stored(tensors, pool))}};
  return {
      {tensor_file(std::move(path), composed_file(std::move(tensors), gguf_of(checkpoint), pool))}};
}

std::string_view unquantized_scheme(const Checkpoint& model) {
  const auto is_f16 = [](const auto& entry) { return entry.second.dtype() == Dtype::F16; };
  return std::ranges::any_of(model.tensors, is_f16) ? "gguf-f16" : "gguf-bf16";
}

}  // namespace

const Container kGguf{"gguf", "gguf", lay_out_gguf, kGgufEnding, unquantized_scheme};

}  // namespace graftfs
