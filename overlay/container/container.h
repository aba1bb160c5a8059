#pragma once

#include "overlay/container/view_file.h"
#include "overlay/model/checkpoint.h"

namespace graftfs {

struct Container;

struct OutputOptions {
  const Container* container = nullptr;  // Null for GGUF if the model is that, else safetensors.
  std::optional<uint64_t> shard_size;
  bool always_index = false;
  std::optional<std::string> stem;
  std::optional<Metadata> metadata;
};

struct ShardContents {
  std::shared_ptr<const Shard> shard;
  std::vector<Tensor> tensors;  // As Tensor::stored gives them.
  GgufKeys gguf_keys = {};
  // In place of the first two, for a file that no view shows whole.
  std::vector<NamedTensor> made = {};
  std::string warning = {};
};

struct WeightLayout {
  std::vector<ViewFilePtr> files;
  bool as_stored = false;  // Whether these are the source's own weight files, all unchanged.
};

// A file format: how tensors lie in files.
struct Container {
  std::string_view name;
  // Reads a header, or throws an error that names the file. Null if the format is no source.
  ShardContents (*read)(const Folder& folder, const std::shared_ptr<const SourceFile>& file);
  // Places the checkpoint's tensors, given as the pool stores them, in files, without reading any.
  WeightLayout (*lay_out)(std::vector<SharedTensor> tensors, const Checkpoint& checkpoint,
                          const OutputOptions& output, TensorPool& pool);
};

extern const Container kSafetensors, kNpy, kGguf, kTorch;
// Those that a view can have.
inline constexpr const Container* kContainers[] = {&kSafetensors, &kNpy, &kGguf};

// For a PyTorch file, reads each storage that is used, and says so if one fails its checksum.
std::optional<std::string> find_zip_damage(const SourceUse& use, unsigned threads);

// True for the keys of GGUF that speak of one file's layout, and not of the model.
bool describes_gguf_file(std::string_view key);

// The one file of kNpy for a tensor. Throws for a dtype that numpy lacks.
ViewFilePtr npy_file(std::string path, const NamedTensor& named);

}  // namespace graftfs
