#pragma once

// Tells by their names the files that each process of a distributed run saves. Such a file has a
// part of each tensor, or some of the layers, and nothing inside it says so.

#include <functional>

#include "base/file.h"
#include "overlay/diagnostic.h"
#include "overlay/source/folder.h"

namespace graftfs {

// Where a source lies, on disk or in a repository.
struct SourcePlace {
  Path path;
  bool is_file;
  // Lists the files and folders directly in a folder.
  std::function<std::vector<std::string>(const Path& folder)> list;
};

// Reports a source that is one rank's file or folder. Rank 0 with no sign of another is a model.
void check_one_rank(const Folder& folder, const SourcePlace& place, Diagnostics& diagnostics);

// Throws if the folder's weights are PyTorch files of ranks, or lie in a subfolder for each rank.
void refuse_rank_files(const Folder& folder);

// Lists the files and folders directly under `prefix`, which is empty or ends in a slash.
std::vector<std::string> entries_under(const Folder& folder, std::string_view prefix);

}  // namespace graftfs
