#pragma once

#include <memory>
#include <mutex>

#include "base/file.h"

namespace graftfs {

// Keeps writers from a file for a moment: the kernel grants a read lease only while nobody has the
// file open for writing, and makes whoever opens or truncates it wait. Thread-safe.
class ReadLease {
 public:
  // The file cannot change while this lives.
  using Hold = std::shared_ptr<const void>;

  explicit ReadLease(const File& file) : fd_(file.fd()) {}

  // Null if a writer has the file or is waiting, if it is another user's, or if its file system
  // has no leases.
  Hold hold();

  enum class Writers : uint8_t { None, Some, Unknown };
  // Whether anyone has the file open for writing, or mapped from such an open.
  Writers writers();
  // Whether anyone else is known to have it open or mapped. Call it while there is no hold.
  bool has_other_users();

 private:
  Writers take();

  int fd_;
  std::mutex mutex_;
  size_t holders_ = 0;
};

}  // namespace graftfs
