#pragma once

#include "overlay/tensor/tensor.h"

namespace graftfs {

struct ShardContents {
  std::shared_ptr<const Shard> shard;
  std::vector<NamedTensor> tensors;
};

// Both throw an error that names the file unless it is sound safetensors.
uint64_t read_header_length(const SourceFile& file);
ShardContents read_shard(const std::shared_ptr<const SourceFile>& file);

}  // namespace graftfs
