#pragma once

#include <memory>

#include "base/file.h"

namespace graftfs {

// Another process, which holds open files for this one and for its successors. Thread-safe.
class FileKeeper {
 public:
  virtual ~FileKeeper() = default;

  // Returns the id to fetch it by. The keeper shares the open file, with its locks and leases.
  virtual uint64_t keep(const File& file) = 0;
  // Not open if the keeper has none of that id. What a successor does not fetch is dropped.
  virtual File fetch(uint64_t id, const Path& name) = 0;
  // Does nothing until this process serves the mount, so that a failed start loses nothing.
  virtual void drop(uint64_t id) = 0;
  virtual bool may_drop() const = 0;
  // An inotify instance that the keeper holds too, if there was one to be had.
  virtual const File& inotify() const = 0;
};

}  // namespace graftfs
