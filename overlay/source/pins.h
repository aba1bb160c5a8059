#pragma once

#include "overlay/source/cache_store.h"
#include "overlay/source/folder.h"
#include "overlay/source/journal.h"
#include "overlay/source/pin_file.h"

namespace graftfs {

struct WrongFile {
  std::string label, cause;
};

// Files of one source differ from their pins. It is a LocatedError so that steps pass it on as it
// is.
class PinMismatch : public LocatedError {
 public:
  explicit PinMismatch(std::vector<WrongFile> wrong);

  std::vector<WrongFile> files;
};

struct PinOptions {
  bool checks_hashes;  // Otherwise only sizes are checked.
  CacheStore* cache;
  unsigned threads;
  Journal& journal;
};

// Checks every file of `folder` that has a pin, and makes its hash its identity. In the folder
// that is returned, a weight file without a pin cannot be opened. `pin_file` names the pins in
// errors.
FolderPtr check_pins(FolderPtr folder, Pins pins, const Path& pin_file, const PinOptions& options);

}  // namespace graftfs
