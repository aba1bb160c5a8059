#pragma once

#include <functional>

#include "overlay/tensor/tensor.h"

namespace graftfs {

// The contents of a shard that graftfs puts together.
struct ComposedShard {
  std::string header;
  std::vector<NamedTensor> tensors;  // In the order of their bytes.
};

// Puts tensors, given in name order, into files of at most `shard_size`: the copies in source
// order, then the computed tensors job by job, in files of their own.
std::vector<ComposedShard> compose_shards(std::vector<NamedTensor> tensors,
                                          const Metadata& metadata, uint64_t shard_size);

// The same order, in one file of any size.
ComposedShard compose_single(std::vector<NamedTensor> tensors, const Metadata& metadata);

// Sorts copies by source file and offset; those that are not one run of a source go last.
void sort_by_source(std::vector<NamedTensor>& copies);

// Moves those that match out of `tensors`. Both lists keep their order.
std::vector<NamedTensor> take_if(std::vector<NamedTensor>& tensors,
                                 const std::function<bool(const NamedTensor&)>& matches);

}  // namespace graftfs
