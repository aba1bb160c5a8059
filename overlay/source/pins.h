#pragma once

#include <map>
#include <optional>
#include <string>

#include "base/digest.h"
#include "overlay/source/cache_store.h"
#include "overlay/source/folder.h"
#include "overlay/source/journal.h"

namespace graftfs {

struct Pin {
  Digest sha256;
  std::optional<uint64_t> size;
};

// Pins are keyed by the file's name.
using Pins = std::map<std::string, Pin>;

// Reads `sha256sum` output, or the JSON object at `pointer`. Errors start with `where`.
Pins parse_pins(std::string_view text, const std::string& pointer, const std::string& where);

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
