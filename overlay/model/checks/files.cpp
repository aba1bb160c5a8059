#include "overlay/model/checks/files.h"

#include <fmt/core.h>

#include "base/text.h"
#include "codec/safetensors.h"
#include "overlay/source/file_names.h"

namespace graftfs {

std::vector<std::string> find_lfs_pointers(const Checkpoint& checkpoint) {
  constexpr uint64_t kLongestPointer = 1024;
  std::vector<std::string> warnings;
  for (const auto& [name, file] : checkpoint.files) {
    // The Hub sends what a pointer stands for.
    if (!file.folder || file.folder->is_remote() || stands_for_weights(name) ||
        !contains_any(name, {"token", "vocab", "merges", "model", ".json", ".jinja"}))
      continue;
    const DataPtr data = file.open(name);
    if (data->size() <= kLongestPointer && read_all(*data).starts_with(kLfsPointerStart))
      warnings.push_back(fmt::format(
          "{}/{} is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`",
          file.folder->label(), name));
  }
  return warnings;
}

}  // namespace graftfs
