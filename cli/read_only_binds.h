#pragma once

#include <map>
#include <optional>
#include <vector>

#include "base/file.h"

namespace graftfs {

// Gives a command a mount namespace in which a folder is read-only, even for root, and each of its
// links is the very file that it leads to.
class ReadOnlyBinds {
 public:
  // Whether the host allows that, without taking a privilege from the command.
  static bool are_possible(const Path& any_folder);

  // `links` maps the path of every link in the folder to the file that the link must lead to.
  ReadOnlyBinds(const Path& folder, const std::map<std::string, const File*>& links);

  // For a child that is about to run the command; it is safe after fork. Returns 0 or an errno.
  int enter() const;

 private:
  struct Entry {
    enum class Kind : uint8_t { Folder, BoundFolder, BoundFile };

    Kind kind;
    std::string from, to;
    std::optional<struct stat> expected = {};
  };

  explicit ReadOnlyBinds(const Path& folder);

  void add_entries(const std::string& prefix, const std::map<std::string, const File*>& links);
  bool enter_namespace() const;
  static bool place(const Entry& entry);

  const Path folder_;
  // This descriptor still reaches the folder after something has been mounted over it.
  const File beneath_;
  const std::string users_, groups_;
  std::vector<Entry> entries_;  // Each folder before what it holds.
};

}  // namespace graftfs
