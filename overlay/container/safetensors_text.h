#pragma once

// The headers and the index of composed shards.

#include "overlay/container/view_file.h"

namespace graftfs {

// A header and then the tensors. Their data start at `remainder` modulo `modulus`.
FileContents shard_contents(std::vector<SharedTensor> tensors, const Metadata& metadata,
                            uint64_t modulus, uint64_t remainder, TensorPool& pool);

DataPtr index_text(const std::vector<ViewFilePtr>& shards);

}  // namespace graftfs
