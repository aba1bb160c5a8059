#pragma once

#include "overlay/container/view_file.h"
#include "overlay/model/checkpoint.h"

namespace graftfs {

struct Container;

struct OutputOptions {
  const Container* container = nullptr;  // Null for that of the model's dialect.
  std::optional<uint64_t> shard_size;
  bool always_index = false;
  std::optional<std::string> stem;
  std::optional<Metadata> metadata;
};

struct WeightLayout {
  std::vector<ViewFilePtr> files;
  bool as_stored = false;  // Whether these are the source's own weight files, all unchanged.
};

// A way to write a view's tensors as files.
struct Container {
  std::string_view name;
  std::string_view holds;  // The models that it can show, by the container of their dialect.
  // Places the checkpoint's tensors, given as the pool stores them, in files, without reading any.
  WeightLayout (*lay_out)(std::vector<SharedTensor> tensors, const Checkpoint& checkpoint,
                          const OutputOptions& output, TensorPool& pool);
  // If a whole model is one file, the ending by which the name of an export asks for that.
  std::string_view ending = {};
  // If set, it gives the scheme that converts a model which the container does not hold.
  std::string_view (*conversion)(const Checkpoint& model) = nullptr;
};

extern const Container kSafetensors, kNpy, kGguf;
inline constexpr const Container* kContainers[] = {&kSafetensors, &kNpy, &kGguf};

// `name` must be that of one.
const Container& container_named(std::string_view name);

// The one whose single file has such a name, or null.
const Container* container_of_file(std::string_view path);

struct ViewFiles {
  std::vector<ViewFilePtr> files;   // Sorted by path.
  std::vector<std::string> hidden;  // Weights in other forms, left out.
};

// The weights in their container, and the other files that belong with them. It takes the tensors
// out of the checkpoint.
ViewFiles lay_out(Checkpoint& checkpoint, const OutputOptions& output, TensorPool& pool);

// The one file of kNpy for a tensor. Throws for a dtype that numpy lacks.
ViewFilePtr npy_file(std::string path, const NamedTensor& named);

}  // namespace graftfs
