#include "fs/batch/shared_reads.h"

#include <algorithm>
#include <map>
#include <utility>

namespace graftfs {
namespace {

// Jobs that start to read at the same place are taken to read the same weight.
using FirstRead = std::pair<const void*, uint64_t>;

FirstRead first_read_of(const Job& job) {
  Needs needs;
  job.collect(0, 1, needs);
  if (needs.spans.empty()) return {&job, 0};
  return {needs.spans.front().file, needs.spans.front().offset};
}

Digest digest_of_pieces(const ViewFile& file, const FileJob& job) {
  Hasher hasher;
  for (const uint32_t extent : job.extents) hasher.add(file.extents[extent].data->traits().digest);
  return hasher.add(job.job->chunk_units()).finish();
}

}  // namespace

std::vector<std::vector<size_t>> groups_sharing_reads(const std::vector<ViewFilePtr>& files) {
  constexpr size_t kMostFiles = 32;
  std::vector<std::vector<size_t>> groups;
  std::map<FirstRead, size_t> group_of;
  for (size_t index = 0; index < files.size(); ++index) {
    std::vector<FirstRead> reads;
    std::map<size_t, size_t> shared;  // How many of its weights each group with room reads.
    for (const FileJob& job : files[index]->jobs) {
      const auto known = group_of.find(reads.emplace_back(first_read_of(*job.job)));
      if (known != group_of.end() && groups[known->second].size() < kMostFiles)
        ++shared[known->second];
    }
    const auto best = std::ranges::max_element(shared, {}, &decltype(shared)::value_type::second);
    const size_t group = best != shared.end() ? best->first : groups.size();
    groups.resize(std::max(groups.size(), group + 1));
    groups[group].push_back(index);
    // The parts of split files end at different weights, so one file may tie groups together.
    for (const auto& [other, count] : shared) {
      if (other == group || groups[other].empty() ||
          groups[group].size() + groups[other].size() > kMostFiles)
        continue;
      std::ranges::move(std::exchange(groups[other], {}), std::back_inserter(groups[group]));
      for (auto& entry : group_of)
        if (entry.second == other) entry.second = group;
    }
    for (const FirstRead& read : reads) group_of[read] = group;
  }
  std::erase_if(groups, [](const std::vector<size_t>& group) { return group.empty(); });
  return groups;
}

ChunkOrder order_for_shared_reads(const std::vector<const ChunkMap*>& files,
                                  const std::function<bool(FileChunk)>& is_wanted) {
  struct Turn {
    std::tuple<size_t, double, size_t> place;  // The weight, how far into it, and which bytes.
    FileChunk chunk;
  };
  std::vector<Turn> turns;
  std::map<FirstRead, size_t> weights;
  std::map<Digest, size_t> results;
  for (size_t file = 0; file < files.size(); ++file) {
    size_t weight = 0, result = 0;
    for (size_t index = 0; index < files[file]->chunk_count(); ++index) {
      const ChunkMap::Chunk chunk = files[file]->chunk(index);
      const Job& job = *chunk.source.job;
      if (chunk.first_unit == 0) {
        weight = weights.try_emplace(first_read_of(job), weights.size()).first->second;
        result =
            results.try_emplace(digest_of_pieces(files[file]->file(), chunk.source), results.size())
                .first->second;
      }
      const double done = static_cast<double>(chunk.first_unit) / static_cast<double>(job.units());
      if (is_wanted({file, index})) turns.push_back({{weight, done, result}, {file, index}});
    }
  }
  std::ranges::stable_sort(turns, {}, &Turn::place);
  ChunkOrder order;
  for (size_t i = 0; i < turns.size(); ++i) {
    if (i == 0 || turns[i].place != turns[i - 1].place) order.starts.push_back(i);
    order.chunks.push_back(turns[i].chunk);
  }
  order.starts.push_back(turns.size());
  return order;
}

}  // namespace graftfs
