#pragma once

#include <vector>

#include "base/file.h"

namespace graftfs {

inline constexpr std::string_view kStagingName = ".graftfs-export";

// Where an export's files gather until all are written. Unless published, it leaves nothing behind.
// Wherever the process is killed, a target that is being replaced reads as the old export or the
// new.
class Staging {
 public:
  // It `replaces` if the target has content that may go.
  Staging(const Path& target, bool replaces);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  // Turns the links that a killed export has left in the target into files again.
  static void tidy(const Path& target);

  Path path() const { return root_ / "new"; }
  void publish(bool as_one_file);

 private:
  void take(const Path& root);
  void require_safe_swap() const;
  void switch_by_links();
  void move_into_empty() const;
  void remove_root() const;

  const Path target_;
  const bool is_folder_, replaces_;
  Path root_;  // Beside the target or, if no rename can replace that, inside it.
  File lock_;
  std::vector<Path> created_;
};

}  // namespace graftfs
