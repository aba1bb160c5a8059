#pragma once

// What a plan's list of views was read from, so that `mount --watch` can tell when it changes.

#include <map>
#include <vector>

#include "base/digest.h"
#include "base/file.h"
#include "base/json.h"

namespace graftfs {

struct FolderPattern {
  Path base;
  std::string glob;

  bool operator<(const FolderPattern& other) const {
    return std::tie(base, glob) < std::tie(other.base, other.glob);
  }
  bool operator==(const FolderPattern&) const = default;
};

class Watched {
 public:
  // Call it before the file is read, so that no change is missed.
  void add_file(const Path& file);
  // The folders that match and hold a whole model or adapter, in natural order. Each is named by
  // its path from the first part with a wildcard on.
  std::vector<std::string> whole_folders(const FolderPattern& pattern);

  // The same files and patterns, as they are now.
  Watched again() const;
  // Whether a reload would find the same recipe, and the same files in the same whole folders.
  bool operator==(const Watched&) const = default;

  std::vector<std::string> patterns_without_folders() const;

  Json saved() const;
  static Watched load(const Json& saved);

 private:
  using Stamps = std::map<std::string, Digest>;  // Of the whole folders, by name.

  static Stamps look_at(const FolderPattern& pattern, const Stamps& known);

  std::map<Path, Digest> files_;
  std::map<FolderPattern, Stamps> folders_;
};

}  // namespace graftfs
