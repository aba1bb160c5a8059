#pragma once

#include "overlay/container/view_file.h"
#include "overlay/model/checkpoint.h"

namespace graftfs {

struct Container;

struct OutputOptions {
  const Container* container = nullptr;  // If null, the model's dialect chooses it.
  std::optional<uint64_t> shard_size;
  bool always_index = false, one_file = false;
  unsigned threads = 1;  // How many may lay out the files. No byte depends on it.
  std::optional<std::string> stem;
  std::optional<Metadata> metadata;
  std::optional<std::string> folder;  // Where the files appear, in place of the view's name.
  bool card = false;
};

struct WeightLayout {
  std::vector<ViewFilePtr> files;
  bool as_stored = false;  // Whether these are the source's own weight files, all unchanged.
};

// A way to write a view's tensors as files.
struct Container {
  std::string_view name;
  std::string_view holds;  // It shows models whose dialect has this container.
  // Places the tensors in files, without reading any. They come from TensorPool::as_stored.
  WeightLayout (*lay_out)(std::vector<SharedTensor> tensors, const Checkpoint& checkpoint,
                          const OutputOptions& output, TensorPool& pool);
  // The file extension that selects it in an export, if it holds a whole model in one file.
  std::string_view ending = {};
  // Returns the scheme that converts a model which it cannot show. May be null.
  std::string_view (*conversion)(const Checkpoint& model) = nullptr;
};

extern const Container kSafetensors, kNpy, kGguf;
inline constexpr const Container* kContainers[] = {&kSafetensors, &kNpy, &kGguf};

// `name` must be the name of a container.
const Container& container_named(std::string_view name);

// Returns the single-file container that the path's extension selects, or null.
const Container* container_of_file(std::string_view path);

struct ViewFiles {
  std::vector<ViewFilePtr> files;   // Sorted by path.
  std::vector<std::string> hidden;  // Weights in other forms, left out.
};

// Lays out the weights in their container, and adds the files that belong with them. Moves the
// tensors out of the checkpoint.
ViewFiles lay_out(Checkpoint& checkpoint, const OutputOptions& output, TensorPool& pool);

// Writes one tensor as a .npy file. Throws for a dtype that numpy lacks.
ViewFilePtr npy_file(std::string path, const NamedTensor& named);

}  // namespace graftfs
