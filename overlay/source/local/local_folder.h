#pragma once

#include "overlay/diagnostic.h"
#include "overlay/source/folder.h"
#include "overlay/source/local/local_file.h"

namespace graftfs {

// An input lies in the mount point or the export folder.
class InputInDestination : public LocatedError {
 public:
  using LocatedError::LocatedError;
};

struct LocalFolderOptions {
  // The mount point or export folder, canonical: it is not listed, and no link may lead into it.
  Path destination;
  // Leaves out links that lead out of the folder, unless they are safetensors files.
  bool confine_links = false;
  LocalFileOptions files = {};
};

// `path` is a folder, or one file that brings no siblings. What is left out is reported.
FolderPtr open_local_folder(const Path& path, const std::string& label,
                            const LocalFolderOptions& options, Diagnostics& diagnostics);

}  // namespace graftfs
