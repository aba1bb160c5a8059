#include "overlay/container/layout.h"

#include <algorithm>

#include "overlay/source/file_names.h"

namespace graftfs {

Layout lay_out(const Checkpoint& checkpoint, const OutputOptions& output) {
  const std::string stem = output.stem.value_or(checkpoint.stem);
  WeightLayout weights =
      (output.container != nullptr ? *output.container : kSafetensors).lay_out(checkpoint, output);
  Layout layout{std::move(weights.files), {}};
  for (const auto& [name, file] : checkpoint.files) {
    const bool belongs =
        file.content ||
        (name == kAdapterConfigFile && (stem == kAdapterStem || checkpoint.tensors.empty())) ||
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
