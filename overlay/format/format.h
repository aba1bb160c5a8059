#pragma once

// A format finds a model's files in a folder, and then reads them all into a checkpoint.

#include <any>
#include <functional>

#include "overlay/recipe/context.h"

namespace graftfs {

struct ModelSource {
  FolderPtr folder;
  // In a source written as PATH#POINTER, the pointer selects the model among what was saved.
  std::optional<std::string> pointer = {};
  // A trainer may leave an adapter beside its save, which has all else that was trained too.
  bool prefers_save = false;

  auto operator<=>(const ModelSource&) const = default;
};

struct IndexEntry {
  std::string tensor;
  uint32_t shard;  // An index into WeightFiles::shards.
};

// Which files of a folder hold its model.
struct WeightFiles {
  std::vector<std::string> shards;  // Sorted. With an index, some may be missing.
  std::string stem = "model";
  // False if a loader would pick other files than these.
  bool sound = true;
  std::optional<std::string> index = {};
  std::vector<IndexEntry> indexed = {};  // Sorted by tensor.
  // A shard that is missing from the numbered series. It is set only when there is no index.
  std::optional<std::string> gap = {};
  // A training checkpoint has this in place of shards. See StoredWeights.
  std::optional<std::string> save_prefix = {};
};

// A file's header in its format's own type, or why it cannot be used.
struct HeaderOutcome {
  std::any header;
  std::string error;
};

using KnownHeaders = std::map<std::pair<ModelSource, std::string>, HeaderOutcome>;

// Holds the state of one model while its files are read into a checkpoint.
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

  // Returns each shard's header, parsed in parallel and only once in a plan. A header is null if it
  // is not needed, or is unusable and there is an index. Its tensors are then absent.
  template <typename Header>
  std::vector<const Header*> headers(Header (*parse)(const ModelSource&, const SourceFilePtr&)) {
    parse_headers([&](const SourceFilePtr& file) { return std::any(parse(source, file)); });
    std::vector<const Header*> parsed(outcomes_.size());
    for (size_t i = 0; i < parsed.size(); ++i)
      if (outcomes_[i] != nullptr) parsed[i] = std::any_cast<Header>(&outcomes_[i]->header);
    return parsed;
  }

  // Returns what a format makes of all its files together, which it does only once in a plan.
  template <typename Contents>
  const Contents& once(const std::function<Contents()>& make) {
    std::any& known = known_[{source, ""}].header;
    if (!known.has_value()) known = make();
    return std::any_cast<const Contents&>(known);
  }

  // How many files may be read at once.
  unsigned threads() const;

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
  std::vector<std::string> misfiled_;  // Tensors that the index omits or misplaces.
  bool sound_ = true;
};

struct Format {
  // Finds the model's files, if the folder has any in this format. Throws if they are inconsistent.
  std::optional<WeightFiles> (*detect)(Folder& folder, Diagnostics& diagnostics);
  Checkpoint (*read)(Reading& reading);
  bool has_mappings = false;  // A source's pointer can pick one.
};

const Format& safetensors_format();
const Format& gguf_format();
const Format& usual_torch_format();
const Format& training_format();
const Format& other_torch_format();

// Turns folders into checkpoints, reading each header once.
class CheckpointReader {
 public:
  // If it `remembers`, consecutive requests for one model assemble it only once.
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

// Fills in the shards from the index, or else the stem and any gap from the shards' names.
void complete_shards(Folder& folder, WeightFiles& files);

// Whether the source names one file, and not its folder.
bool is_one_file(const Folder& folder);

std::string bytes_at(const SourceFile& file, ByteRange range);
// Returns the first `count` bytes, or the whole file if it is shorter.
std::string first_bytes(const SourceFile& file, uint64_t count);

// Reads the header of the safetensors that fill the file from `start` on.
struct SafetensorsShard {
  std::shared_ptr<const Shard> shard;
  std::vector<Tensor> tensors;
};
SafetensorsShard read_safetensors_shard(const SourceFilePtr& file, uint64_t start = 0);

// `pointer` leads to weights of the source that are not read.
void report_unread_mapping(std::string_view source, std::string_view pointer,
                           Diagnostics& diagnostics);

}  // namespace graftfs
