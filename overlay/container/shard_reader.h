#pragma once

#include "overlay/tensor/tensor.h"

namespace graftfs {

struct ShardContents {
  std::shared_ptr<const Shard> shard;
  std::vector<NamedTensor> tensors;
};

// Throws an error that names the file unless it is valid safetensors.
ShardContents read_shard(const std::shared_ptr<const SourceFile>& file);

}  // namespace graftfs
