#include "overlay/container/safetensors_shards.h"

#include <algorithm>
#include <atomic>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/json_string.h"
#include "base/parallel.h"
#include "overlay/source/file_names.h"
#include "overlay/tensor/listed_text.h"
#include "overlay/tensor/reduction.h"

namespace graftfs {
namespace {

// Lists `opening`, then `count` items with commas between them, then `closing`.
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

constexpr std::string_view kIndexIndent = "\n    ", kIndexColon = ": ",
                           kIndexClosing = "\n  }\n}\n";

std::string index_opening(const std::vector<ViewFilePtr>& shards) {
  uint64_t total_size = 0;
  for (const ViewFilePtr& shard : shards) total_size += shard->size - shard->data_start;
  return fmt::format("{{\n  \"metadata\": {{\n    \"total_size\": {}\n  }},\n  \"weight_map\": {{",
                     total_size);
}

TextItems index_items(const std::vector<ViewFilePtr>& shards) {
  std::vector<IndexLine> lines;
  for (const ViewFilePtr& shard : shards)
    for (const PlacedTensor& entry : shard->tensors)
      lines.push_back({entry.named.get(), shard.get()});
  lines.shrink_to_fit();
  std::ranges::sort(
      lines, {}, [](const IndexLine& line) -> auto& { return line.tensor->name; });
  const size_t count = lines.size();
  return json_members(index_opening(shards), count, std::string(kIndexClosing),
                      [lines = std::move(lines)](size_t line, std::string& out) {
                        append_json_string(out.append(kIndexIndent), lines[line].tensor->name);
                        append_json_string(out.append(kIndexColon), lines[line].shard->path);
                      });
}

uint64_t index_size(const std::vector<ViewFilePtr>& shards, unsigned threads) {
  std::atomic<uint64_t> members = 0;  // Each with a comma, which the last lacks.
  parallel_for(shards.size(), threads, [&](size_t at) {
    const ViewFile& shard = *shards[at];
    const uint64_t rest =
        kIndexIndent.size() + kIndexColon.size() + json_string_size(shard.path) + 1;
    uint64_t size = 0;
    for (const PlacedTensor& entry : shard.tensors) size += json_string_size(entry.name()) + rest;
    members += size;
  });
  return index_opening(shards).size() + (members > 0 ? members - 1 : 0) + kIndexClosing.size();
}

// A run this long is worth the padding that lets a file system share its blocks.
constexpr uint64_t kLargeRunBytes = 64 * kKiB;
// Only one source per file can keep its offsets, so sources this large are not mixed.
constexpr uint64_t kLargeSourceBytes = 64 * kMiB;

// A group is one copied tensor, or the outputs of one job. It stays in one shard.
using TensorGroup = std::span<SharedTensor>;

const Data& data_of(const SharedTensor& entry) { return entry->tensor.data_ref(); }

const JobData* job_output(const SharedTensor& entry) { return as_job_data(data_of(entry)); }

const SourceFile* source_of(const SharedTensor& entry) {
  const auto span = data_of(entry).as_span();
  return span ? span->file : nullptr;
}

// Sorts `places`, and the tensors with them. Each has the `index` of its tensor.
void put_in_order(std::vector<SharedTensor>& tensors, auto& places) {
  if (std::ranges::is_sorted(places)) return;
  std::ranges::sort(places);
  std::vector<SharedTensor> sorted;
  sorted.reserve(tensors.size());
  for (const auto& place : places) sorted.push_back(std::move(tensors[place.index]));
  tensors = std::move(sorted);
}

// Brings the outputs of each job together, where the first of them is.
std::vector<TensorGroup> group_by_job(std::vector<SharedTensor>& computed) {
  struct Place {
    // Codes go before scales, so the scales are already computed when a reader reaches them.
    uint32_t first, output, index;

    auto operator<=>(const Place&) const = default;
  };
  std::vector<Place> places;
  places.reserve(computed.size());
  std::unordered_map<const Job*, uint32_t> firsts(computed.size() / 2);
  for (const SharedTensor& entry : computed) {
    const auto index = static_cast<uint32_t>(places.size());
    const JobData* data = job_output(entry);
    places.push_back(data == nullptr ? Place{index, 0, index}
                                     : Place{firsts.try_emplace(&data->job(), index).first->second,
                                             static_cast<uint32_t>(data->output()), index});
  }
  put_in_order(computed, places);
  std::vector<TensorGroup> groups;
  for (size_t start = 0, end = 0; start < places.size(); start = end) {
    while (end < places.size() && places[end].first == places[start].first) ++end;
    groups.push_back(TensorGroup(computed).subspan(start, end - start));
  }
  return groups;
}

uint64_t group_cost(TensorGroup group) {
  uint64_t cost = 0;
  for (const SharedTensor& entry : group) cost += data_of(entry).size();
  if (const JobData* output = job_output(group.front())) {
    for (const ReductionPtr& reduction : output->job().reductions())
      cost += reduction->input_bytes();
  }
  return cost;
}

// Shards have no gaps, so tensors whose size would misalign their successors go last.
void order_for_alignment(std::vector<SharedTensor>& tensors) {
  const auto width = [](const SharedTensor& entry) { return dtype_width(entry->tensor.dtype()); };
  const unsigned widest = width(*std::ranges::max_element(tensors, {}, width));
  const auto odd = std::stable_partition(
      tensors.begin(), tensors.end(),
      [&](const SharedTensor& entry) { return data_of(entry).size() % widest == 0; });
  std::ranges::stable_sort(odd, tensors.end(), std::greater(), width);
}

// Returns where in a page the data should start, so that the most bytes keep their source offset.
std::optional<uint64_t> block_remainder(const std::vector<SharedTensor>& tensors) {
  std::map<uint64_t, uint64_t> bytes_by_remainder;
  uint64_t offset = 0;
  for (const SharedTensor& entry : tensors) {
    if (const auto span = data_of(entry).as_span(); span && (span->offset - offset) % 8 == 0)
      bytes_by_remainder[(span->offset - offset) % kPageBytes] += span->length;
    offset += data_of(entry).size();
  }
  const auto best =
      std::ranges::max_element(bytes_by_remainder, {}, [](auto& e) { return e.second; });
  if (best == bytes_by_remainder.end() || best->second < kLargeRunBytes) return std::nullopt;
  return best->first;
}

FileContents finish_shard(std::vector<TensorGroup> groups, const Metadata& metadata,
                          TensorPool& pool) {
  // Reading a header reads ahead into the first job, so a cheap one goes there.
  if (data_of(groups.front().front()).traits().computed) {
    std::vector<uint64_t> costs(groups.size());
    std::ranges::transform(groups, costs.begin(), group_cost);
    const auto cheapest = groups.begin() + (std::ranges::min_element(costs) - costs.begin());
    std::rotate(groups.begin(), cheapest, cheapest + 1);
  }
  std::vector<SharedTensor> tensors;
  for (const TensorGroup group : groups) std::ranges::move(group, std::back_inserter(tensors));
  order_for_alignment(tensors);
  const auto remainder = block_remainder(tensors);
  return shard_contents(std::move(tensors), metadata, remainder ? kPageBytes : 8,
                        remainder.value_or(0), pool);
}

class ShardPacker {
 public:
  ShardPacker(const Metadata& metadata, uint64_t limit)
      : limit_(limit), empty_header_(HeaderWriter(metadata).finish().size() + 8) {}

  void add(TensorGroup group) {
    uint64_t header = 0, data = 0;
    for (const SharedTensor& entry : group) {
      const auto& [name, tensor] = *entry;
      header += HeaderWriter::entry_bound(name, tensor.dtype(), tensor.shape(), limit_);
      data += data_of(entry).size();
    }
    const bool may_pad =
        !data_of(group.front()).traits().computed && data_ + data >= kLargeRunBytes;
    const uint64_t full_header = empty_header_ + header_ + header + (may_pad ? kPageBytes : 0);
    if (full_header + data_ + data > limit_ || full_header > kMaxHeaderBytes) close();
    open_.push_back(group);
    header_ += header;
    data_ += data;
  }

  void close() {
    if (!open_.empty()) shards.push_back(std::exchange(open_, {}));
    header_ = data_ = 0;
  }

  uint64_t open_bytes() const { return data_; }

  std::vector<std::vector<TensorGroup>> shards;

 private:
  uint64_t limit_, empty_header_;
  std::vector<TensorGroup> open_;
  uint64_t header_ = 0, data_ = 0;
};

// Leaves the copies in `tensors`, in source order, and returns the rest.
std::vector<SharedTensor> take_computed(std::vector<SharedTensor>& tensors) {
  std::vector<SharedTensor> computed =
      take_if(tensors, [](const SharedTensor& entry) { return data_of(entry).traits().computed; });
  sort_by_source(tensors);
  return computed;
}

// Zip headers lie between the tensors of a PyTorch file, so one shard can keep the page offsets
// only of tensors that have the same one. Takes such groups out of `copies`, unless that would
// split a model that fits in one file.
std::map<uint64_t, std::vector<SharedTensor>> take_page_groups(std::vector<SharedTensor>& copies,
                                                               uint64_t shard_size) {
  constexpr uint64_t kTorchAlignment = 64;  // It bounds the number of groups.
  const auto can_keep_pages = [](const SharedTensor& copy) {
    const auto span = data_of(copy).as_span();
    return span && span->length > kLargeRunBytes && span->length % kPageBytes == 0 &&
           span->offset % kTorchAlignment == 0 && has_torch_ending(span->file->facts().name);
  };
  std::unordered_set<const SourceFile*> sources;
  uint64_t bytes = 0;
  for (const SharedTensor& copy : copies) {
    if (!can_keep_pages(copy)) continue;
    sources.insert(source_of(copy));
    bytes += data_of(copy).size();
  }
  if (bytes < 2 * kLargeSourceBytes || (sources.size() == 1 && bytes <= shard_size)) return {};
  std::map<uint64_t, std::vector<SharedTensor>> groups;
  for (SharedTensor& copy : take_if(copies, can_keep_pages))
    groups[data_of(copy).as_span()->offset % kPageBytes].push_back(std::move(copy));
  return groups;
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

// The index's size does not depend on the order of its lines, so they are sorted only on a read.
DataPtr index_text(const std::vector<ViewFilePtr>& shards, unsigned threads) {
  Data::Traits traits;
  Hasher hasher;
  hasher.add("index");
  for (const ViewFilePtr& shard : shards) {
    hasher.add(shard->path).add(shard->digest);
    traits.mode &= shard->mode;
  }
  traits.digest = hasher.finish();
  traits.size = index_size(shards, threads);
  return listed_text(traits, [shards] { return index_items(shards); });
}

std::vector<SharedTensor> take_if(std::vector<SharedTensor>& tensors,
                                  const std::function<bool(const SharedTensor&)>& matches) {
  std::vector<SharedTensor> taken;
  taken.reserve(tensors.size());
  for (SharedTensor& entry : tensors)
    if (matches(entry)) taken.push_back(std::move(entry));
  std::erase(tensors, nullptr);
  tensors.shrink_to_fit();
  return taken;
}

void sort_by_source(std::vector<SharedTensor>& copies) {
  // Files sort by name and not by label, so that the bytes do not depend on how a path was spelled.
  // Sources with the same name follow the order of their first tensors.
  struct Place {
    bool scattered;
    std::string_view file;
    size_t source;
    uint64_t offset, length;
    size_t index;

    auto operator<=>(const Place&) const = default;
  };
  std::unordered_map<const SourceFile*, size_t> numbers;
  std::vector<Place> places;
  places.reserve(copies.size());
  for (size_t i = 0; i < copies.size(); ++i) {
    const auto span = data_of(copies[i]).as_span();
    places.push_back(span ? Place{false, span->file->facts().name,
                                  numbers.try_emplace(span->file, numbers.size()).first->second,
                                  span->offset, span->length, i}
                          : Place{.scattered = true, .index = i});
  }
  put_in_order(copies, places);
}

std::vector<FileContents> compose_shards(std::vector<SharedTensor> tensors,
                                         const Metadata& metadata, uint64_t shard_size,
                                         unsigned threads, TensorPool& pool) {
  std::vector<SharedTensor> computed = take_computed(tensors);
  ShardPacker packer(metadata, shard_size);
  auto page_groups = take_page_groups(tensors, shard_size);
  for (auto& [place, group] : page_groups) {
    for (SharedTensor& copy : group) packer.add({&copy, 1});
    packer.close();
  }

  std::unordered_map<const SourceFile*, uint64_t> bytes_by_source;
  for (const SharedTensor& copy : tensors) bytes_by_source[source_of(copy)] += data_of(copy).size();
  const SourceFile* previous = nullptr;
  for (SharedTensor& copy : tensors) {
    const SourceFile* source = source_of(copy);
    if (std::exchange(previous, source) != source && source != nullptr &&
        std::min(packer.open_bytes(), bytes_by_source[source]) >= kLargeSourceBytes) {
      packer.close();
    }
    packer.add({&copy, 1});
  }
  packer.close();
  for (const TensorGroup job : group_by_job(computed)) packer.add(job);
  packer.close();
  std::vector<FileContents> shards(packer.shards.size());
  parallel_for(shards.size(), threads, [&](size_t at) {
    shards[at] = finish_shard(std::move(packer.shards[at]), metadata, pool);
  });
  return shards;
}

FileContents compose_single(std::vector<SharedTensor> tensors, const Metadata& metadata,
                            TensorPool& pool) {
  std::vector<SharedTensor> computed = take_computed(tensors);
  std::vector<TensorGroup> groups = group_by_job(computed);
  uint64_t copied = 0;
  for (const SharedTensor& copy : tensors) copied += data_of(copy).size();
  if (!tensors.empty()) groups.emplace(groups.begin(), tensors);
  FileContents file = finish_shard(std::move(groups), metadata, pool);
  // Caching a few copies lets the kernel pass the file through. Many would fill the cache.
  file.caches_copies =
      copied < std::max(kLargeSourceBytes, (file.tensors.back().end() - copied) / 8);
  return file;
}

}  // namespace graftfs
