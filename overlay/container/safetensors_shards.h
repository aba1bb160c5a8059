#pragma once

#include <functional>

#include "overlay/container/view_file.h"

namespace graftfs {

// Makes a header and places the tensors after it, starting at `remainder` modulo `modulus`.
FileContents shard_contents(std::vector<SharedTensor> tensors, const Metadata& metadata,
                            uint64_t modulus, uint64_t remainder, TensorPool& pool);

DataPtr index_text(const std::vector<ViewFilePtr>& shards, unsigned threads);

// Puts tensors, given in name order, into files of at most `shard_size`: the copies in source
// order, then the computed tensors job by job, in files of their own. Large copies from PyTorch's
// files come first, grouped so that they keep their places in their pages.
std::vector<FileContents> compose_shards(std::vector<SharedTensor> tensors,
                                         const Metadata& metadata, uint64_t shard_size,
                                         unsigned threads, TensorPool& pool);

// Puts the copies and then the computed tensors into one file of any size.
FileContents compose_single(std::vector<SharedTensor> tensors, const Metadata& metadata,
                            TensorPool& pool);

// Sorts copies by source file and offset. A copy that is not one run of a source goes last.
void sort_by_source(std::vector<SharedTensor>& copies);

// Moves the matching tensors out of `tensors`. Both lists keep their order.
std::vector<SharedTensor> take_if(std::vector<SharedTensor>& tensors,
                                  const std::function<bool(const SharedTensor&)>& matches);

}  // namespace graftfs
