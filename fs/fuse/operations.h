#pragma once

#include "fs/fuse/adviser.h"
#include "fs/fuse/direct_readers.h"
#include "fs/fuse/handles.h"
#include "fs/fuse/passthrough.h"
#include "fs/fuse/pending_reply.h"
#include "fs/handover/keeper_link.h"
#include "fs/tree/mount_options.h"
#include "fs/tree/reloader.h"

namespace graftfs {

// Translates the kernel's requests. What may have to wait is answered later, by the thread that
// waited. Thread-safe.
class Operations {
 public:
  // A spliced reply and its header must fit a pipe, which holds at most 1 MiB. Requests of 256 KiB
  // or 1 MiB are no faster.
  static constexpr unsigned kRequestBytes = 512 * kKiB;

  struct Setup {
    const Path& folder;
    const MountOptions& options;
    Engine& engine;
    Generations& generations;
    Reloader& reloader;
    KeeperLink& keeper;
    bool has_stacked_backing;  // Whether a file to pass through may lie on overlayfs or FUSE.
  };

  explicit Operations(const Setup& setup)
      : handles(setup.keeper.ledger()),
        passthrough(setup.keeper.ledger(), setup.keeper),
        direct_readers(setup.keeper, passthrough, setup.options.settle),
        adviser(setup.folder, setup.engine),
        setup_(setup) {}

  // The callbacks for a session whose user data is an Operations.
  static const fuse_lowlevel_ops& table();
  // Tells the kernel's number for the request that this thread is about to serve.
  static void begin_request(uint64_t unique);
  // Takes over what a predecessor had open. Call it before any request but INIT.
  void resume(const std::map<uint64_t, ServedViewPtr>& views);

  // The threads that take requests wait for nothing else, and copy only what is in memory.
  unsigned receivers() const { return setup_.engine.budget.io_threads; }

  Handles handles;
  Passthrough passthrough;
  PendingReplies pending;
  DirectReaders direct_readers;
  Adviser adviser;

 private:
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
  void control(fuse_req_t request, unsigned command);
  void share(fuse_req_t request, unsigned command, const Handle& opened, ConstBytes message);

  template <auto Method, typename... Arguments>
  static void guarded(fuse_req_t request, Arguments... arguments) noexcept;

  std::shared_ptr<PendingReply> defer(fuse_req_t request, bool is_direct = false);
  struct stat attributes(const Inode& inode) const;
  void answer_lookup(PendingReply& reply, fuse_ino_t folder, const std::string& name) const;
  void open_file(fuse_req_t request, Handle opened, const fuse_file_info& info);
  void open_report(fuse_req_t request, const Handle& opened, const fuse_file_info& info);
  void answer_open(PendingReply& reply, Handle opened, fuse_file_info info);
  // Counts an open of the inode, or else refuses the request.
  bool admit(fuse_req_t request, const Inode& inode, pid_t process);
  std::string report(const Inode& inode) const;
  Handles::Ptr handle(uint64_t id) const;
  void close(uint64_t id);

  Setup setup_;
  UnfinishedLoads loads_;
  bool pins_direct_reads_ = false;  // Set by INIT, before any other request.
  const Path preload_library_ = find_preload_library();
};

}  // namespace graftfs
