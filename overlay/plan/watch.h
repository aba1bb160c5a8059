#pragma once

// What a plan's list of views was read from, so that `mount --watch` can tell when it changes.

#include <map>
#include <optional>
#include <vector>

#include "base/digest.h"
#include "base/file.h"
#include "base/json.h"
#include "overlay/source/folder.h"

namespace graftfs {

struct FolderPattern {
  Path base;
  std::string glob;

  bool operator<(const FolderPattern& other) const {
    return std::tie(base, glob) < std::tie(other.base, other.glob);
  }
  bool operator==(const FolderPattern&) const = default;
};

// Whether a file is being saved into the folder under a temporary name.
bool is_being_saved(const Path& folder);

class Watched {
 public:
  // Call it before the file is read, so that no change is missed.
  void add_file(const Path& file);
  // The folders that match and hold one whole save of a model or adapter, in natural order. Each is
  // named by its path from the first part with a wildcard on.
  std::vector<std::string> whole_folders(const FolderPattern& pattern);

  // One that watches nothing yet, but knows which saves this one has seen.
  Watched successor() const;
  // The same files and patterns, as they are now.
  Watched again() const;
  // Whether a reload would find the same recipe, and the same files in the same whole folders.
  bool operator==(const Watched& other) const;
  bool has_any_file_changed() const;
  // False unless that is the name of a whole folder.
  bool has_folder_changed(const std::string& name) const;
  // True also if neither has a folder of that name.
  bool has_same_folder(const Watched& other, const std::string& name) const;

  // Why each folder that holds parts of two saves is left out, by its name.
  std::map<std::string, std::string> half_saved() const;
  std::vector<std::string> patterns_without_folders() const;

  Json saved() const;
  static Watched load(const Json& saved);

 private:
  using Shards = std::map<std::string, uint64_t>;  // Each file's number changes with its bytes.

  struct Folder {
    Path path;
    std::optional<Digest> stamp;  // Null while it is being written, so that it is looked at anew.
    bool is_whole = false;
    Shards last_save = {};  // As it was when the folder was last whole.
    std::string why_half = {};
  };
  using Folders = std::map<std::string, Folder>;

  static Folders look_at(const FolderPattern& pattern, const Folders& known);
  static Folder look_at(const Path& path, const Folder& known);
  static std::map<std::string, Digest> whole_stamps(const Folders& folders);

  std::map<Path, Digest> files_;
  std::map<FolderPattern, Folders> folders_, earlier_;
};

}  // namespace graftfs
