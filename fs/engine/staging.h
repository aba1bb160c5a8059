#pragma once

#include <vector>

#include "base/file.h"

namespace graftfs {

// Throws unless an export may take this place: it is absent or empty, or may be replaced.
void check_export_folder(const Path& target, bool replaces, bool as_one_file);

// Where an export's files gather until all are written. Unless published, it leaves nothing behind.
class Staging {
 public:
  explicit Staging(const Path& target);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  const Path& path() const { return path_; }
  void publish(bool replaces, bool as_one_file);

 private:
  void move_into_target();

  Path target_;
  bool inside_;  // A folder that exists may be a mount point, which no rename can replace.
  Path path_;
  File lock_;
  std::vector<Path> created_;
};

}  // namespace graftfs
