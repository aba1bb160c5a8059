#pragma once

// Reading a model's files. A format finds its files in a folder, and is then given them all.

#include <any>
#include <functional>

#include "overlay/recipe/context.h"

namespace graftfs {

struct ModelSource {
  FolderPtr folder;
  // For a source written as FILE#POINTER, which part of the file is the model.
  std::optional<std::string> pointer = {};

  auto operator<=>(const ModelSource&) const = default;
};

struct IndexEntry {
  std::string tensor;
  uint32_t shard;  // Among WeightFiles::shards.
};

// Which files of a folder hold its model.
struct WeightFiles {
  std::vector<std::string> shards;  // Sorted. With an index, some may be missing.
  std::string stem = "model";
  // False if a loader would pick other files than these.
  bool sound = true;
  std::optional<std::string> index = {};
  std::vector<IndexEntry> indexed = {};  // Sorted by tensor.
  // Without an index, a shard that the numbering of the others shows to be missing.
  std::optional<std::string> gap = {};
};

// A file's header in its format's own type, or why it cannot be used.
struct HeaderOutcome {
  std::any header;
  std::string error;
};

using KnownHeaders = std::map<std::pair<ModelSource, std::string>, HeaderOutcome>;

// One model on its way from its files to a checkpoint.
class Reading {
 public:
  Reading(const ModelSource& from, const WeightFiles& found, const LoadRequest& request,
          KnownHeaders& known, unsigned threads, Diagnostics& sink)
      : source(from),
        files(found),
        diagnostics(sink),
        request_(request),
        known_(known),
        threads_(threads) {}

  // The header of each shard, parsed on several threads and only once in a plan. It is null for one
  // that is not needed, and for an unusable one of an index, whose tensors are then absent.
  template <typename Header>
  std::vector<const Header*> headers(Header (*parse)(const ModelSource&, const SourceFilePtr&)) {
    parse_headers([&](const SourceFilePtr& file) { return std::any(parse(source, file)); });
    std::vector<const Header*> parsed(outcomes_.size());
    for (size_t i = 0; i < parsed.size(); ++i)
      if (outcomes_[i] != nullptr) parsed[i] = std::any_cast<Header>(&outcomes_[i]->header);
    return parsed;
  }

  // Adds a tensor, which may be made of bytes from any of the files. `shard` is where an index
  // would list it. The name and the tensor must stay where they are until finish().
  void add(size_t shard, std::string_view name, const Tensor& tensor);

  // Adds the tensors of a file that a view could show whole, as Tensor::stored gives them.
  void add(size_t shard, std::shared_ptr<const Shard> whole, const std::vector<Tensor>& tensors);

  // Matches the tensors with the index. The checkpoint has the folder's other files too.
  Checkpoint finish(const std::any& header = {});

  const ModelSource& source;
  const WeightFiles& files;
  Diagnostics& diagnostics;

 private:
  struct Found {
    std::string_view name;
    const Tensor* tensor;
    uint32_t shard;
  };

  void parse_headers(const std::function<std::any(const SourceFilePtr&)>& parse);
  Tensor indexed_tensor(const IndexEntry& entry, std::span<const Found> holders);
  Tensor unindexed_tensor(std::span<const Found> holders);

  const LoadRequest& request_;
  KnownHeaders& known_;
  unsigned threads_;
  std::vector<const HeaderOutcome*> outcomes_;
  std::vector<Found> found_;
  std::vector<std::shared_ptr<const Shard>> whole_;
  std::vector<std::string> misfiled_;  // The index omits them, or names another shard.
  bool sound_ = true;
};

struct Format {
  // Null if the folder has no model in this format. Throws if it has one that cannot be trusted.
  std::optional<WeightFiles> (*detect)(Folder& folder, Diagnostics& diagnostics);
  Checkpoint (*read)(Reading& reading);
  std::vector<std::string_view> adapter_files = {};
};

const Format& safetensors_format();
const Format& gguf_format();
const Format& torch_format();

// Turns folders into checkpoints, reading each header once.
class CheckpointReader {
 public:
  // If it `remembers`, a model that is asked for again and again is put together only once.
  CheckpointReader(unsigned threads, bool remembers) : threads_(threads), remembers_(remembers) {}

  Checkpoint read(const ModelSource& source, const LoadRequest& request, Diagnostics& diagnostics);

 private:
  struct Remembered {
    ModelSource source;
    Checkpoint checkpoint;
    Diagnostics diagnostics;
  };

  Checkpoint read_anew(const ModelSource& source, const LoadRequest& request,
                       Diagnostics& diagnostics);

  unsigned threads_;
  bool remembers_;
  Remembered last_;
  KnownHeaders headers_;
};

// Top-level files with this ending. Names with a leading dot are macOS's shadow files.
std::vector<std::string> top_level_files(const Folder& folder, std::string_view ending);

// Fills in the shards from the index, or else the stem and any gap from the shards' names.
void complete_shards(Folder& folder, WeightFiles& files);

// As many as the file has, up to `count`.
std::string first_bytes(const SourceFile& file, uint64_t count);

// For a PyTorch file, reads each storage that is used, and says so if one fails its checksum.
std::optional<std::string> find_zip_damage(const SourceUse& use, unsigned threads);

}  // namespace graftfs
