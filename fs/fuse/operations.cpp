#include "fs/fuse/operations.h"

#include <spdlog/spdlog.h>

#include <climits>

#include "fs/fuse/control.h"
#include "fs/fuse/processes.h"

namespace graftfs {
namespace {

constexpr unsigned kBackgroundRequests = 64;
// A spliced reply and its header must fit a pipe, which holds at most 1 MiB.
constexpr unsigned kRequestBytes = 512 * kKiB;

// A file's attributes never change, since other content gets another inode. Names are not
// cached at all, so a reload needs no invalidation, which can deadlock.
double attribute_seconds(const Inode& inode) { return inode.file ? 86400 : 1; }

mode_t type_bits(Inode::Kind kind) {
  if (kind == Inode::Kind::Folder) return S_IFDIR;
  return kind == Inode::Kind::Link ? S_IFLNK : S_IFREG;
}

void refuse(fuse_req_t request, int error) { fuse_reply_err(request, error); }

}  // namespace

// No exception may unwind into libfuse. Each method replies as its last act.
template <auto Method, typename... Arguments>
void Operations::guarded(fuse_req_t request, Arguments... arguments) noexcept {
  try {
    (static_cast<Operations*>(fuse_req_userdata(request))->*Method)(request, arguments...);
  } catch (const std::exception& error) {
    spdlog::error("{}", error.what());
    refuse(request, EIO);
  }
}

const fuse_lowlevel_ops& Operations::table() {
  static const fuse_lowlevel_ops operations{
      .init = [](void* self, fuse_conn_info* info) { static_cast<Operations*>(self)->init(*info); },
      .lookup = guarded<&Operations::lookup>,
      .getattr = guarded<&Operations::getattr>,
      .readlink = guarded<&Operations::readlink>,
      .open = guarded<&Operations::open>,
      .read = guarded<&Operations::read>,
      .release = guarded<&Operations::release>,
      .opendir = guarded<&Operations::open>,
      .readdir = guarded<&Operations::readdir>,
      .releasedir = guarded<&Operations::release>,
      .statfs = guarded<&Operations::statfs>,
      .ioctl = guarded<&Operations::ioctl>};
  return operations;
}

void Operations::init(fuse_conn_info& connection) {
  connection.max_write = kRequestBytes;
  connection.max_background = kBackgroundRequests;
  connection.congestion_threshold = kBackgroundRequests * 3 / 4;
  // The kernel never interrupts an asynchronous O_DIRECT read, so its reader could not be killed.
#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 17)
  fuse_unset_feature_flag(&connection, FUSE_CAP_ASYNC_DIO);
  fuse_set_feature_flag(&connection, FUSE_CAP_SPLICE_WRITE);
#else
  connection.want &= ~FUSE_CAP_ASYNC_DIO;
  connection.want |= connection.capable & FUSE_CAP_SPLICE_WRITE;
#endif
  passthrough.negotiate(connection, setup_.options.passthrough);
}

struct stat Operations::attributes(const Inode& inode) const {
  const MountOptions& options = setup_.options;
  mode_t mode = inode.kind == Inode::Kind::Folder ? 0555 : 0444;
  uint64_t size = 0;
  if (inode.kind == Inode::Kind::File) {
    size = inode.file->reader->file().size;
    if (!options.umask) mode = inode.file->reader->file().mode;
  }
  mode &= ~options.umask.value_or(0);
  if (inode.kind == Inode::Kind::Link) {
    size = inode.file->link->native().size();
    mode = 0777;
  }
  struct stat status {};
  status.st_ino = inode.number;
  status.st_mode = type_bits(inode.kind) | mode;
  status.st_nlink = 1;
  status.st_uid = options.uid;
  status.st_gid = options.gid;
  status.st_size = static_cast<off_t>(size);
  status.st_blksize = 128 * kKiB;
  // Fewer blocks would make `cp` and `tar` take the file for sparse.
  status.st_blocks = static_cast<blkcnt_t>(ceil_div(size, 512));
  status.st_atime = status.st_mtime = status.st_ctime =
      inode.file ? inode.view->created() : setup_.generations.tree()->created();
  return status;
}

void Operations::lookup(fuse_req_t request, fuse_ino_t folder, const char* name) {
  const auto inode = setup_.generations.tree()->look_up(folder, name);
  if (!inode) return refuse(request, ENOENT);
  const fuse_entry_param entry{
      .ino = inode->number, .attr = attributes(*inode), .attr_timeout = attribute_seconds(*inode)};
  fuse_reply_entry(request, &entry);
}

// On ESTALE the kernel looks the path up again, and finds the new generation.
void Operations::getattr(fuse_req_t request, fuse_ino_t number, fuse_file_info* /*info*/) {
  const auto inode = setup_.generations.tree()->find(number);
  if (!inode) return refuse(request, ESTALE);
  const struct stat status = attributes(*inode);
  fuse_reply_attr(request, &status, attribute_seconds(*inode));
}

void Operations::readlink(fuse_req_t request, fuse_ino_t number) {
  const auto inode = setup_.generations.tree()->find(number);
  if (!inode || inode->kind != Inode::Kind::Link) return refuse(request, ESTALE);
  // The open that follows goes elsewhere, so this is the only sign of a loader at work.
  if (!setup_.generations.hold(inode->view)) return refuse(request, ESTALE);
  inode->view->note_close();
  fuse_reply_readlink(request, inode->file->link->c_str());
}

void Operations::statfs(fuse_req_t request, fuse_ino_t /*number*/) {
  constexpr uint64_t kBlockBytes = 4096;
  struct statvfs facts {};
  facts.f_bsize = facts.f_frsize = kBlockBytes;
  facts.f_namemax = NAME_MAX;
  const auto tree = setup_.generations.tree();
  for (const auto& [folder, view] : tree->views()) {
    facts.f_files += view->files().size();
    for (const ViewFilePtr& file : view->view().files)
      facts.f_blocks += ceil_div(file->size, kBlockBytes);
  }
  fuse_reply_statfs(request, &facts);
}

std::string Operations::report(const Inode& inode) const {
  const Json status = mount_status({setup_.folder, passthrough.why_off(), setup_.reloader.state()},
                                   setup_.engine, setup_.generations, inode.view.get());
  return inode.kind == Inode::Kind::Status ? dump_json(status) : metrics_text(status);
}

void Operations::open_file(const Inode& inode, pid_t process, fuse_file_info& info) {
  // An error here reaches the loader as an error; one in a read would reach it as SIGBUS.
  inode.file->reader->check_sources();
  if (!adviser_.is_helper(process)) inode.file->reader->on_open();
  if (passthrough.open(*inode.file, info)) ++inode.view->stats().passthrough_opens;
}

void Operations::open(fuse_req_t request, fuse_ino_t number, fuse_file_info* info) {
  if ((info->flags & O_ACCMODE) != O_RDONLY) return refuse(request, EROFS);
  const auto tree = setup_.generations.tree();
  const auto inode = tree->find(number);
  if (!inode) return refuse(request, ESTALE);
  const auto opened = std::make_shared<Handle>(Handle{*inode, (info->flags & O_DIRECT) != 0});
  if (inode->kind == Inode::Kind::Folder) {
    opened->entries = tree->list(number);
  } else if (!inode->file) {
    opened->text = report(*inode);
    info->direct_io = 1;  // Its size is not known beforehand.
  } else {
    if (adviser_.is_late(*inode->file, fuse_req_ctx(request)->pid))
      return refuse(request, ECANCELED);
    if (!setup_.generations.hold(inode->view)) return refuse(request, ESTALE);
    try {
      open_file(*inode, fuse_req_ctx(request)->pid, *info);
    } catch (const std::exception& error) {
      inode->view->note_close();
      inode->view->stats().record_error(error.what());
      return refuse(request, EIO);
    }
  }
  {
    const std::lock_guard lock(mutex_);
    handles_[info->fh = ++last_handle_] = opened;
  }
  if (fuse_reply_open(request, info) != 0) close(info->fh);
}

std::shared_ptr<const Operations::Handle> Operations::handle(uint64_t id) {
  const std::lock_guard lock(mutex_);
  return handles_.at(id);
}

void Operations::close(uint64_t id) {
  const auto closed = handle(id);
  if (const Inode& inode = closed->inode; inode.file) {
    passthrough.close(*inode.file);
    inode.view->note_close();
  }
  const std::lock_guard lock(mutex_);
  handles_.erase(id);
}

void Operations::release(fuse_req_t request, fuse_ino_t /*number*/, fuse_file_info* info) {
  close(info->fh);
  fuse_reply_err(request, 0);
}

void Operations::read(fuse_req_t request, fuse_ino_t /*number*/, size_t size, off_t offset,
                      fuse_file_info* info) {
  const auto opened = handle(info->fh);
  const auto reply = std::make_shared<ReadReply>(request, opened->is_direct);
  try {
    if (const auto& file = opened->inode.file) {
      if (!opened->is_direct && !adviser_.is_helper(fuse_req_ctx(request)->pid))
        adviser_.follow(*file, offset);
      file->reader->read(offset, size, reply);
      waiting_reads.add(reply);
    } else {
      const std::string_view text = opened->text;
      reply->send(std::array{bytes_of(text.substr(std::min<size_t>(offset, text.size()), size))});
    }
  } catch (const std::exception& error) {
    spdlog::error("{}", error.what());
    reply->fail();
  }
}

void Operations::readdir(fuse_req_t request, fuse_ino_t /*number*/, size_t size, off_t offset,
                         fuse_file_info* info) {
  const auto opened = handle(info->fh);
  std::vector<char> buffer(size);
  size_t used = 0;
  for (; static_cast<size_t>(offset) < opened->entries.size(); ++offset) {
    const FolderEntry& entry = opened->entries[offset];
    struct stat status {};
    status.st_ino = entry.number;
    status.st_mode = type_bits(entry.kind);
    const size_t length = fuse_add_direntry(request, buffer.data() + used, size - used,
                                            entry.name.c_str(), &status, offset + 1);
    if (length > size - used) break;
    used += length;
  }
  fuse_reply_buf(request, buffer.data(), used);
}

void Operations::ioctl(fuse_req_t request, fuse_ino_t number, unsigned command, void* /*argument*/,
                       fuse_file_info* /*info*/, unsigned /*flags*/, const void* /*in*/,
                       size_t /*in_size*/, size_t /*out_size*/) {
  if (number != Tree::kRoot || (command != kIdentifyCommand && command != kReloadCommand))
    return refuse(request, ENOTTY);
  ControlAnswer answer{static_cast<uint64_t>(::getpid()), own_pid_namespace(), 0};
  if (command == kReloadCommand) {
    const uid_t caller = fuse_req_ctx(request)->uid;
    if (caller != 0 && caller != ::geteuid()) return refuse(request, EPERM);
    answer.reloads_requested = setup_.reloader.request();
  }
  fuse_reply_ioctl(request, 0, &answer, sizeof answer);
}

}  // namespace graftfs
