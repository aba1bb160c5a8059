#pragma once

#include "overlay/source/file_keeper.h"
#include "overlay/source/local/read_lease.h"

namespace graftfs {

// A source as the keeper holds it while this lives: open, and watched for a first write. The watch
// ends with that write, so whether it is still there tells a successor what happened while no
// server ran, and nobody has to read an event.
class KeptFile {
 public:
  struct Ticket {
    uint64_t id;
    int watch;  // Negative if there is none.
  };
  using Writers = ReadLease::Writers;

  // Call it before the file's status is first taken.
  KeptFile(std::shared_ptr<FileKeeper> keeper, const File& file);
  // Takes over what a predecessor kept.
  KeptFile(std::shared_ptr<FileKeeper> keeper, Ticket ticket);
  KeptFile(const KeptFile&) = delete;
  KeptFile& operator=(const KeptFile&) = delete;
  ~KeptFile();

  Ticket ticket() const { return ticket_; }

  // Throws if the keeper does not have it.
  static File open(FileKeeper& keeper, Ticket ticket, const Path& path);
  // Whether this host has written the file, or closed it after opening it for that, since it was
  // kept.
  static Writers writers(const FileKeeper& keeper, Ticket ticket, const File& file);

 private:
  std::shared_ptr<FileKeeper> keeper_;
  Ticket ticket_;
};

}  // namespace graftfs
