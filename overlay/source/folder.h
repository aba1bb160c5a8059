#pragma once

#include <memory>
#include <string>
#include <vector>

#include "overlay/source/source_file.h"

namespace graftfs {

// The files of a source: a local folder, one file, or a Hub repository at one commit.
class Folder {
 public:
  virtual ~Folder() = default;

  // For messages and manifests.
  virtual const std::string& label() const = 0;
  // Relative paths of the files at every depth, sorted.
  virtual const std::vector<std::string>& names() const = 0;
  // The same object for the same name each time; throws with the cause if the file is unusable.
  // Thread-safe.
  virtual SourceFilePtr open(const std::string& name) = 0;
  // The same for a file that is taken for the model's weights, whatever its name.
  virtual SourceFilePtr open_weights(const std::string& name) { return open(name); }
  // Whether reading a header costs a round trip over the network.
  virtual bool is_remote() const { return false; }
};

using FolderPtr = std::shared_ptr<Folder>;

}  // namespace graftfs
