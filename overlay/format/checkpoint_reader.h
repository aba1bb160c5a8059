#pragma once

#include <functional>
#include <map>

#include "overlay/container/container.h"
#include "overlay/format/weight_files.h"

namespace graftfs {

struct LoadRequest {
  enum class Kind : uint8_t {
    Model,
    Adapter,   // The adapter's file, whatever else the folder holds.
    FilesOnly  // No tensors; the source needs no weights.
  };
  Kind kind = Kind::Model;
  // If set, a remote shard is read only when the index gives it a tensor that is wanted, or that
  // belongs to the same module as one. The other tensors are absent.
  std::function<bool(std::string_view name)> wanted = {};
  // Whether a YAML or JSON file is a mergekit config, even if only files are wanted.
  bool may_be_merge = false;
  bool may_be_gguf = false;
};

// Turns folders into checkpoints, reading each header once.
class CheckpointReader {
 public:
  // If it `remembers`, a model that is asked for again and again is put together only once.
  CheckpointReader(unsigned threads, bool remembers) : threads_(threads), remembers_(remembers) {}

  Checkpoint read(const FolderPtr& folder, const LoadRequest& request,
                  std::vector<std::string>& warnings);

  // A shard's tensors, or why it cannot be used.
  struct Outcome {
    ShardContents contents;
    std::string error;
  };

 private:
  struct Remembered {
    FolderPtr folder;
    Checkpoint checkpoint;
    std::vector<std::string> warnings;
  };

  Checkpoint read_anew(const FolderPtr& folder, const LoadRequest& request,
                       std::vector<std::string>& warnings);
  std::vector<const Outcome*> read_shards(Folder& folder, const WeightFiles& files,
                                          const std::vector<bool>& wanted);

  unsigned threads_;
  bool remembers_;
  Remembered last_;
  std::map<std::pair<const Folder*, std::string>, Outcome> outcomes_;
};

}  // namespace graftfs
