#pragma once

#include "overlay/container/view_file.h"
#include "overlay/model/checkpoint.h"

namespace graftfs {

struct OutputOptions {
  bool npy = false;
  std::optional<uint64_t> shard_size;
  bool always_index = false;
  std::optional<std::string> stem;
  std::optional<Metadata> metadata;
};

struct Layout {
  std::vector<ViewFilePtr> files;   // Sorted by path.
  std::vector<std::string> hidden;  // Weights in other forms, left out.
};

Layout lay_out(const Checkpoint& checkpoint, const OutputOptions& output);

}  // namespace graftfs
