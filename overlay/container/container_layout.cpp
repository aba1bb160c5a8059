#include "overlay/container/container_layout.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "overlay/source/file_names.h"

namespace graftfs {

Layout lay_out(Checkpoint& checkpoint, const OutputOptions& output, TensorPool& pool) {
  const std::string stem = output.stem.value_or(checkpoint.stem);
  const bool has_tensors = !checkpoint.tensors.empty();
  const Container& usual = checkpoint.gguf ? kGguf : kSafetensors;
  const Container& container = output.container != nullptr ? *output.container : usual;
  if (checkpoint.gguf && &container != &kGguf)
    fail("the model is GGUF, and graftfs cannot show it as {}", container.name);
  WeightLayout weights = container.lay_out(pool.as_stored(std::exchange(checkpoint.tensors, {})),
                                           checkpoint, output, pool);
  Layout layout{std::move(weights.files), {}};
  for (const auto& [name, file] : checkpoint.files) {
    const bool belongs = file.content ||
                         (name == kAdapterConfigFile && (stem == kAdapterStem || !has_tensors)) ||
                         (weights.as_stored && file.folder == checkpoint.stored->folder);
    if (belongs || !stands_for_weights(name)) {
      layout.files.push_back(plain_file(name, file.open(name)));
    } else {
      layout.hidden.push_back(name);
    }
  }
  std::ranges::sort(
      layout.files, {}, [](const ViewFilePtr& file) -> auto& { return file->path; });
  return layout;
}

}  // namespace graftfs
