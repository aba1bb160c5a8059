#pragma once

#include <map>

#include "fs/tree/served_view.h"

namespace graftfs {

using ServedViews = std::map<ViewPlace, ServedViewPtr>;

struct Inode {
  enum class Kind : uint8_t { Folder, File, Link, Status, Metrics };

  uint64_t number;
  Kind kind;
  // A status or metrics file reports on the views in the folder of this one. At the root it is
  // null, and covers all views.
  ServedViewPtr view = nullptr;
  std::shared_ptr<ServedFile> file = nullptr;

  // What stat shows as the inode number.
  uint64_t serial() const;
  // Tells the kernel when a number has come to stand for other bytes, as plan.txt's may under a new
  // server.
  uint64_t content_mark() const { return file ? leading_bits(file->reader->file().digest) : 0; }
  // `view` must have a file of that number.
  static Inode of_file(const ServedViewPtr& view, uint64_t number);
};

struct FolderEntry {
  std::string name;
  uint64_t serial;
  Inode::Kind kind;
};

// The names in a mount at one moment. Immutable.
class Tree {
 public:
  static constexpr uint64_t kRoot = 1;

  // The numbers of folders and reports come from their paths, so that a working folder survives a
  // reload and a new server. Throws if the views have two different files at one path.
  Tree(ServedViews views, time_t created);

  const ServedViews& views() const { return views_; }
  time_t created() const { return created_; }

  // Null for an inode that is no longer shown.
  std::optional<Inode> find(uint64_t number) const;
  std::optional<Inode> look_up(uint64_t folder, std::string_view name) const;
  std::vector<FolderEntry> list(uint64_t folder) const;

 private:
  struct Child {
    uint64_t number;
    Inode::Kind kind;
  };

  struct Folder {
    uint64_t parent = kRoot;
    std::map<std::string, Child, std::less<>> children;
    ServedViewPtr tensors_of;  // Set for `.graftfs/tensors`, which has no children of its own.
  };

  uint64_t make_folder(const Path& path);
  void add(const Path& path, Child child);
  void add_reports(const Path& folder, const ServedViewPtr& view);
  void add_folder(const Path& folder, const std::vector<ServedViewPtr>& views);
  void add_inspection(const Path& folder, const ServedViewPtr& view);

  ServedViews views_;
  time_t created_;
  std::map<uint64_t, Folder> folders_{{kRoot, {}}};
  std::map<uint64_t, Inode> reports_;
  std::map<uint64_t, ServedViewPtr> by_generation_;
};

}  // namespace graftfs
