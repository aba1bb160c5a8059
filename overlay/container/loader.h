#pragma once

#include <map>

#include "overlay/container/shard_reader.h"
#include "overlay/steps/step.h"

namespace graftfs {

// Turns folders into checkpoints, reading each header once.
class Loader {
 public:
  explicit Loader(unsigned threads) : threads_(threads) {}

  Checkpoint load(const FolderPtr& folder, const LoadRequest& request,
                  std::vector<std::string>& warnings);

  // A shard's tensors, or why it cannot be used.
  struct Outcome {
    ShardContents contents;
    std::string error;
  };

 private:
  std::vector<const Outcome*> read_shards(Folder& folder, const std::vector<std::string>& names,
                                          const std::vector<bool>& wanted);

  unsigned threads_;
  std::map<std::pair<const Folder*, std::string>, Outcome> outcomes_;
};

}  // namespace graftfs
