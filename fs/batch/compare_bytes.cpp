#include <algorithm>
#include <atomic>
#include <cstring>

#include "fs/batch/compare.h"
#include "fs/batch/data_stream.h"

namespace graftfs {
namespace {

std::vector<const Data*> stored_data(const Tensor& tensor) {
  if (tensor.quantized() == nullptr) return {tensor.data().get()};
  std::vector<const Data*> data;
  for (const QuantizedPart& part : sorted_parts(tensor)) data.push_back(part.tensor.data().get());
  return data;
}

void compare_range(const Data& before, const Data& after, ByteRange range,
                   std::atomic<bool>& differs) {
  DataStream one(before, range.offset, range.length), other(after, range.offset, range.length);
  while (!differs) {
    const ConstBytes left = one.next(DataStream::kLargestStep);
    if (left.empty()) return;
    if (std::memcmp(left.data(), other.next(left.size()).data(), left.size()) != 0) differs = true;
  }
}

Digest content_digest(const Tensor& tensor, uint64_t limit) {
  Hasher hasher;
  for (const Data* data : stored_data(tensor)) {
    DataStream stream(*data, 0, std::min(limit, data->size()));
    for (ConstBytes piece; !(piece = stream.next(DataStream::kLargestStep)).empty();)
      hasher.update(piece);
  }
  return hasher.finish();
}

}  // namespace

std::vector<bool> have_same_bytes(const std::vector<TensorPair>& pairs, Engine& engine) {
  std::vector<std::atomic<bool>> differs(pairs.size());
  // Most tensors that differ do so from the start, and the rest of them is never loaded.
  std::vector<StreamWork> starts, rests;
  for (size_t i = 0; i < pairs.size(); ++i) {
    const auto before = stored_data(pairs[i].before), after = stored_data(pairs[i].after);
    for (size_t part = 0; part < before.size(); ++part) {
      const Data &one = *before[part], &other = *after[part];
      if (one.traits().digest == other.traits().digest) continue;
      const auto share_of = [&](ByteRange range) {
        const auto collect = [&, range, i](Needs& needs) {
          for (const Data* data : {&one, &other})
            if (!differs[i]) data->collect(range.offset, range.length, needs);
        };
        return StreamWork{pairs[i].name, range.length,
                          DataStream::memory_for(one) + DataStream::memory_for(other), collect,
                          [&, range, i] { compare_range(one, other, range, differs[i]); }};
      };
      const uint64_t start = std::min(one.size(), kMiB);
      starts.push_back(share_of({0, start}));
      for (const ByteRange range : stream_segments(one.size() - start))
        rests.push_back(share_of({start + range.offset, range.length}));
    }
  }
  for (const auto* work : {&starts, &rests}) run_stream_work("comparing", *work, engine);
  std::vector<bool> same(pairs.size());
  for (size_t i = 0; i < pairs.size(); ++i) same[i] = !differs[i];
  return same;
}

Digest expression_digest(const Tensor& tensor) {
  Hasher hasher;
  for (const Data* data : stored_data(tensor)) hasher.add(data->traits().digest);
  return hasher.finish();
}

std::vector<Digest> content_digests(const std::vector<NamedTensor>& tensors, uint64_t limit,
                                    Engine& engine) {
  std::vector<Digest> digests(tensors.size());
  std::vector<StreamWork> work;
  work.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto collect = [&, i](Needs& needs) {
      for (const Data* data : stored_data(tensors[i].tensor))
        data->collect(0, std::min(limit, data->size()), needs);
    };
    StreamWork share{tensors[i].name, 0, 0, collect,
                     [&, i] { digests[i] = content_digest(tensors[i].tensor, limit); }};
    for (const Data* data : stored_data(tensors[i].tensor)) {
      share.bytes += std::min(limit, data->size());
      share.memory = std::max(share.memory, DataStream::memory_for(*data));
    }
    work.push_back(std::move(share));
  }
  run_stream_work("finding renames", work, engine);
  return digests;
}

}  // namespace graftfs
