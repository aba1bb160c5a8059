#include "overlay/container/safetensors_text.h"

#include <algorithm>

#include "base/json_string.h"
#include "overlay/tensor/listed_text.h"

namespace graftfs {
namespace {

// `opening`, then `count` items with commas between them, then `closing`.
TextItems json_members(std::string opening, size_t count, std::string closing, auto append) {
  return {count + 2, [opening = std::move(opening), count, closing = std::move(closing),
                      append = std::move(append)](size_t item, std::string& out) {
            if (item == 0 || item > count) {
              out += item == 0 ? opening : closing;
              return;
            }
            if (item > 1) out += ',';
            append(item - 1, out);
          }};
}

struct IndexLine {
  const NamedTensor* tensor;
  const ViewFile* shard;
};

TextItems index_items(const std::vector<ViewFilePtr>& shards, bool in_order) {
  std::vector<IndexLine> lines;
  uint64_t total_size = 0;
  for (const ViewFilePtr& shard : shards) {
    for (const PlacedTensor& entry : shard->tensors)
      lines.push_back({entry.named.get(), shard.get()});
    total_size += shard->size - shard->data_start;
  }
  lines.shrink_to_fit();
  if (in_order)
    std::ranges::sort(
        lines, {}, [](const IndexLine& line) -> auto& { return line.tensor->name; });
  const size_t count = lines.size();
  return json_members(
      fmt::format("{{\n  \"metadata\": {{\n    \"total_size\": {}\n  }},\n  \"weight_map\": {{",
                  total_size),
      count, "\n  }\n}\n", [lines = std::move(lines)](size_t line, std::string& out) {
        out += "\n    ";
        append_json_string(out, lines[line].tensor->name);
        out += ": ";
        append_json_string(out, lines[line].shard->path);
      });
}

}  // namespace

FileContents shard_contents(std::vector<SharedTensor> tensors, const Metadata& metadata,
                            uint64_t modulus, uint64_t remainder, TensorPool& pool) {
  HeaderWriter writer(metadata);
  const size_t entries_start = writer.size() + (metadata.empty() ? 0 : 1);
  for (const SharedTensor& entry : tensors)
    writer.add(entry->name, entry->tensor.dtype(), entry->tensor.shape());
  const size_t entries_end = writer.size();
  const std::string text = std::move(writer).finish(modulus, remainder);

  const PlacedTensors placed = pool.share(place_tensors(text.size(), std::move(tensors)));
  const auto append = [placed, start = text.size()](size_t number, std::string& out) {
    const PlacedTensor& entry = placed[number];
    append_header_entry(out, entry.name(), entry.tensor().dtype(), entry.tensor().shape(),
                        entry.offset - start, entry.end() - start);
  };
  const auto list = [opening = text.substr(0, entries_start), closing = text.substr(entries_end),
                     count = placed.size(),
                     append] { return json_members(opening, count, closing, append); };
  return {listed_text(inline_traits(text), list), placed};
}

// Its size does not depend on the order of its lines, so they are sorted only if it is read.
DataPtr index_text(const std::vector<ViewFilePtr>& shards) {
  Data::Traits traits;
  Hasher hasher;
  hasher.add("index");
  for (const ViewFilePtr& shard : shards) {
    hasher.add(shard->path).add(shard->digest);
    traits.mode &= shard->mode;
  }
  traits.digest = hasher.finish();
  const TextItems items = index_items(shards, false);
  std::string text;
  for (size_t item = 0; item < items.count; ++item, traits.size += text.size()) {
    text.clear();
    items.append(item, text);
  }
  return listed_text(traits, [shards] { return index_items(shards, true); });
}

}  // namespace graftfs
