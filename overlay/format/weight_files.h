#pragma once

#include <optional>
#include <string>
#include <vector>

#include "overlay/container/container.h"

namespace graftfs {

struct IndexEntry {
  std::string tensor;
  uint32_t shard;  // Among WeightFiles::shards.
};

// Which files of a folder hold its model.
struct WeightFiles {
  const Container* container = &kSafetensors;
  std::vector<std::string> shards;  // Sorted. With an index, some may be missing.
  std::optional<std::string> index;
  std::vector<IndexEntry> indexed;  // Sorted by tensor.
  std::string stem;
  // False if a loader would pick other files than these.
  bool sound = true;
  // Without an index, a shard that the numbering of the others shows to be missing.
  std::optional<std::string> gap;
  std::vector<std::string> warnings;
};

// Top-level files with this ending. Names with a leading dot are macOS's shadow files.
std::vector<std::string> top_level_files(const Folder& folder, std::string_view ending);

// Safetensors wins over GGUF, and that over PyTorch's files. Throws if the folder has none of them,
// or an index that cannot be trusted.
WeightFiles find_model_files(Folder& folder);
WeightFiles find_adapter_file(Folder& folder);

}  // namespace graftfs
