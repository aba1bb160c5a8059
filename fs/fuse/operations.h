#pragma once

#include <unordered_map>

#include "fs/fuse/adviser.h"
#include "fs/fuse/mount_options.h"
#include "fs/fuse/passthrough.h"
#include "fs/fuse/read_reply.h"
#include "fs/tree/reloader.h"

namespace graftfs {

// Translates the kernel's requests. Thread-safe.
class Operations {
 public:
  struct Setup {
    const Path& folder;
    const MountOptions& options;
    Engine& engine;
    Generations& generations;
    Reloader& reloader;
  };

  explicit Operations(const Setup& setup) : setup_(setup) {}

  // For a session whose user data is an Operations.
  static const fuse_lowlevel_ops& table();

  Passthrough passthrough;
  WaitingReads waiting_reads;

 private:
  // An open file or folder.
  struct Handle {
    Inode inode;
    bool is_direct = false;
    std::string text = {};
    std::vector<FolderEntry> entries = {};
  };

  void init(fuse_conn_info& connection);
  void lookup(fuse_req_t request, fuse_ino_t folder, const char* name);
  void getattr(fuse_req_t request, fuse_ino_t number, fuse_file_info* info);
  void readlink(fuse_req_t request, fuse_ino_t number);
  void statfs(fuse_req_t request, fuse_ino_t number);
  void open(fuse_req_t request, fuse_ino_t number, fuse_file_info* info);
  void read(fuse_req_t request, fuse_ino_t number, size_t size, off_t offset, fuse_file_info* info);
  void readdir(fuse_req_t request, fuse_ino_t number, size_t size, off_t offset,
               fuse_file_info* info);
  void release(fuse_req_t request, fuse_ino_t number, fuse_file_info* info);
  void ioctl(fuse_req_t request, fuse_ino_t number, unsigned command, void* argument,
             fuse_file_info* info, unsigned flags, const void* in, size_t in_size, size_t out_size);

  template <auto Method, typename... Arguments>
  static void guarded(fuse_req_t request, Arguments... arguments) noexcept;

  struct stat attributes(const Inode& inode) const;
  void open_file(const Inode& inode, pid_t process, fuse_file_info& info);
  std::string report(const Inode& inode) const;
  std::shared_ptr<const Handle> handle(uint64_t id);
  void close(uint64_t id);

  Setup setup_;
  Adviser adviser_{setup_.folder, setup_.engine};
  std::mutex mutex_;
  // Owned here, since the kernel sends no RELEASE for what is open when the mount ends.
  std::unordered_map<uint64_t, std::shared_ptr<const Handle>> handles_;
  uint64_t last_handle_ = 0;
};

}  // namespace graftfs
