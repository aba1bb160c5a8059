#include "fs/fuse/operations.h"

#include <climits>
#include <cstring>

#include "base/log.h"
#include "fs/fuse/control.h"
#include "fs/fuse/processes.h"

namespace graftfs {
namespace {

// The kernel sets it in the number of a request that it sends again.
constexpr uint64_t kResentBit = uint64_t{1} << 63;

// A file's attributes never change, since other content gets another inode. Names are not
// cached at all, so a reload needs no invalidation, which can deadlock.
double attribute_seconds(const Inode& inode) { return inode.file ? 86400 : 1; }

mode_t type_bits(Inode::Kind kind) {
  if (kind == Inode::Kind::Folder) return S_IFDIR;
  return kind == Inode::Kind::Link ? S_IFLNK : S_IFREG;
}

template <typename Message>
Message copy_of(ConstBytes bytes) {
  Message message{};
  std::memcpy(&message, bytes.data(), sizeof message);
  return message;
}

// These describe the request that this thread is serving.
thread_local uint64_t request_number = 0;
thread_local bool is_deferred = false;

void refuse(fuse_req_t request, int error) { fuse_reply_err(request, error); }

}  // namespace

// No exception may unwind into libfuse. Each method replies as its last act, or has deferred the
// request, which then fails as its reply is dropped.
template <auto Method, typename... Arguments>
void Operations::guarded(fuse_req_t request, Arguments... arguments) noexcept {
  is_deferred = false;
  try {
    (static_cast<Operations*>(fuse_req_userdata(request))->*Method)(request, arguments...);
  } catch (const std::exception& error) {
    logger().error("{}", describe(error));
    if (!is_deferred) refuse(request, EIO);
  }
}

std::shared_ptr<PendingReply> Operations::defer(fuse_req_t request, bool is_direct) {
  auto reply = pending.add(request, is_direct, (request_number & kResentBit) != 0);
  is_deferred = true;
  return reply;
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

void Operations::begin_request(uint64_t unique) { request_number = unique; }

void Operations::resume(const std::map<uint64_t, ServedViewPtr>& views) {
  std::vector<Inode> files;
  for (const Handles::Ptr& opened : handles.resume(views, *setup_.generations.tree())) {
    if (!opened->inode.file) continue;
    files.push_back(opened->inode);
    opened->inode.view->loaders().note_open(opened->process);
  }
  passthrough.resume(files);
  direct_readers.resume(views);
}

void Operations::init(fuse_conn_info& connection) {
  constexpr unsigned kProtocolOfLinux69 = 40;
  pins_direct_reads_ = connection.proto_minor >= kProtocolOfLinux69;
  connection.max_write = kRequestBytes;
  connection.max_background = setup_.engine.budget.background_requests;
  connection.congestion_threshold = setup_.engine.budget.congested_requests;
  // The kernel never interrupts an asynchronous O_DIRECT read, so its reader could not be killed.
#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 17)
  fuse_unset_feature_flag(&connection, FUSE_CAP_ASYNC_DIO);
  fuse_set_feature_flag(&connection, FUSE_CAP_SPLICE_WRITE);
#else
  connection.want &= ~FUSE_CAP_ASYNC_DIO;
  connection.want |= connection.capable & FUSE_CAP_SPLICE_WRITE;
#endif
  passthrough.negotiate(connection, setup_.options.passthrough, setup_.has_stacked_backing);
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
  status.st_ino = inode.serial();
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

void Operations::answer_lookup(PendingReply& reply, fuse_ino_t folder,
                               const std::string& name) const {
  if (const auto inode = setup_.generations.tree()->look_up(folder, name)) {
    const fuse_entry_param entry{.ino = inode->number,
                                 .generation = inode->content_mark(),
                                 .attr = attributes(*inode),
                                 .attr_timeout = attribute_seconds(*inode)};
    reply.answer(fuse_reply_entry, &entry);
  } else {
    reply.answer(fuse_reply_err, ENOENT);
  }
}

void Operations::lookup(fuse_req_t request, fuse_ino_t folder, const char* name) {
  const auto reply = defer(request);
  const auto find = [this, reply, folder, name = std::string(name)] {
    answer_lookup(*reply, folder, name);
  };
  // Its size depends on how much the cache holds of downloads.
  if (name == std::string_view("plan.txt"))
    return setup_.engine.disks({}).workers().submit(Urgency::Demand, find);
  find();
}

// On ESTALE the kernel looks the path up again, and finds the new generation.
void Operations::getattr(fuse_req_t request, fuse_ino_t number, fuse_file_info* /*info*/) {
  std::optional<Inode> inode = setup_.generations.tree()->find(number);
  if (!inode) inode = handles.find_inode(number);
  if (!inode) return refuse(request, ESTALE);
  const struct stat status = attributes(*inode);
  fuse_reply_attr(request, &status, attribute_seconds(*inode));
}

bool Operations::admit(fuse_req_t request, const Inode& inode, pid_t process) {
  if (!setup_.generations.hold(inode.view, process)) {
    refuse(request, ESTALE);
    return false;
  }
  if (!inode.view->loaders().take_interruption(process) &&
      (adviser.is_helper(process) || loads_.admit(inode, process)))
    return true;
  loads_.forget(inode, process);
  inode.view->loaders().note_refusal(process);
  logger().warn(
      "{}: cannot be opened by process {}, which was loading the view when it was replaced",
      inode.file->reader->label(), process);
  defer(request)->fail();
  inode.view->loaders().note_told(process);
  return false;
}

void Operations::readlink(fuse_req_t request, fuse_ino_t number) {
  const auto inode = setup_.generations.tree()->find(number);
  if (!inode || inode->kind != Inode::Kind::Link) return refuse(request, ESTALE);
  // The open that follows goes elsewhere, so this is the only sign of a loader at work.
  const pid_t process = process_of(fuse_req_ctx(request)->pid);
  if (!admit(request, *inode, process)) return;
  const Backing backing{inode->file->reader->file().whole_source(), nullptr, inode->file->link};
  const auto check = [backing] {
    if (const auto change = backing.find_change()) throw Error(*change);
  };
  const auto answer = [=, this, reply = defer(request)](const std::string& error) {
    if (!error.empty()) {
      inode->view->loaders().note_refusal(process);
      loads_.forget(*inode, process);
      inode->view->stats().record_error(error);
      return reply->fail();
    }
    if (backing.file() != nullptr) direct_readers.note(*inode, process, backing);
    inode->view->loaders().note_close(process);
    reply->answer(fuse_reply_readlink, backing.link->c_str());
  };
  setup_.engine.disks({backing.source}).run(Urgency::Demand, check, answer);
}

void Operations::statfs(fuse_req_t request, fuse_ino_t /*number*/) {
  struct statvfs facts {};
  facts.f_bsize = facts.f_frsize = ServedView::kBlockBytes;
  facts.f_namemax = NAME_MAX;
  const auto tree = setup_.generations.tree();
  for (const auto& [place, view] : tree->views()) {
    facts.f_files += view->files().size();
    facts.f_blocks += view->blocks();
  }
  fuse_reply_statfs(request, &facts);
}

std::string Operations::report(const Inode& inode) const {
  const Json status =
      mount_status({setup_.folder, passthrough.why_off(), setup_.options.passthrough,
                    preload_library_, setup_.reloader.state(), setup_.keeper.facts(),
                    setup_.keeper.header().recovery_time(setup_.options.recovery)},
                   setup_.engine, setup_.generations, inode.view.get());
  return inode.kind == Inode::Kind::Status ? dump_json(status) : metrics_text(status);
}

void Operations::answer_open(PendingReply& reply, Handle opened, fuse_file_info info) {
  handles.add(info.fh, std::move(opened));
  if (!reply.answer(fuse_reply_open, &info)) close(info.fh);
}

void Operations::open_file(fuse_req_t request, Handle opened, const fuse_file_info& info) {
  ServedFile& file = *opened.inode.file;
  const pid_t thread = fuse_req_ctx(request)->pid;
  opened.process = process_of(thread);
  const bool is_helper = adviser.is_helper(opened.process);
  if (is_helper && !adviser.is_being_read(file)) return refuse(request, ECANCELED);
  if (!admit(request, opened.inode, opened.process)) return;

  const auto finish = [this, opened, info, reply = defer(request)](const std::string& error,
                                                                   const Backing& backing) {
    const Inode& inode = opened.inode;
    fuse_file_info chosen = info;
    Handle result = opened;
    try {
      if (!error.empty()) throw Error(error);
      if (const Backing passed = passthrough.open(inode, backing, chosen); passed.file()) {
        result.mode.is_passed_through = true;
        direct_readers.note(inode, opened.process, passed);
        ++inode.view->stats().passthrough_opens;
        inode.view->loaders().note_passthrough();
      }
    } catch (const Error& failure) {
      // An error here reaches the loader as an error; one in a read would reach it as SIGBUS.
      inode.view->loaders().note_refusal(opened.process);
      loads_.forget(inode, opened.process);
      inode.view->stats().record_error(failure.what());
      return reply->fail();
    }
    answer_open(*reply, std::move(result), chosen);
  };
  if (is_helper) return finish("", {});
  const auto [wants_backing, in_use, is_first] = passthrough.wants(file);
  // The preload library opens a file again for each direct read, which is no new load.
  if (is_first || !opened.mode.is_direct) file.reader->restart();
  file.reader->open(wants_backing, in_use, finish);
}

void Operations::open_report(fuse_req_t request, const Handle& opened, const fuse_file_info& info) {
  const auto answer = [this, inode = opened.inode, info, reply = defer(request)] {
    fuse_file_info chosen = info;
    chosen.direct_io = 1;  // Its size is not known beforehand.
    answer_open(*reply, {.inode = inode, .text = report(inode)}, chosen);
  };
  setup_.engine.cache_upkeep.run(
      Urgency::Demand,
      [tree = setup_.generations.tree(), view = opened.inode.view] {
        count_cached_bytes(*tree, view.get());
      },
      [this, answer](const std::string& /*error*/) { direct_readers.look(answer); });
}

void Operations::open(fuse_req_t request, fuse_ino_t number, fuse_file_info* info) {
  if ((info->flags & O_ACCMODE) != O_RDONLY) return refuse(request, EROFS);
  info->fh = request_number & ~kResentBit;
  close(info->fh);  // A predecessor may have opened it, and died before it could answer.
  const auto tree = setup_.generations.tree();
  const auto inode = tree->find(number);
  if (!inode) return refuse(request, ESTALE);
  Handle opened{*inode,
                {.is_direct = (info->flags & O_DIRECT) != 0, .is_direct_safe = pins_direct_reads_}};
  if (inode->file) return open_file(request, std::move(opened), *info);
  if (inode->kind != Inode::Kind::Folder) return open_report(request, opened, *info);
  opened.entries = tree->list(number);
  answer_open(*defer(request), std::move(opened), *info);
}

Handles::Ptr Operations::handle(uint64_t id) const {
  Handles::Ptr found = handles.find(id);
  if (!found) fail("a file that was open when the server was replaced has other bytes now");
  return found;
}

void Operations::close(uint64_t id) {
  const Handles::Ptr closed = handles.find(id);
  if (!closed) return;
  const Inode& inode = closed->inode;
  // In this order, a successor finds the handle or the time of its close, and no handle whose
  // backing id is closed.
  if (inode.file) inode.view->loaders().note_close(closed->process);
  handles.remove(id);
  if (inode.file && passthrough.close(inode)) adviser.note_last_close(*inode.file);
}

void Operations::release(fuse_req_t request, fuse_ino_t /*number*/, fuse_file_info* info) {
  close(info->fh);
  fuse_reply_err(request, 0);
}

void Operations::read(fuse_req_t request, fuse_ino_t /*number*/, size_t size, off_t offset,
                      fuse_file_info* info) {
  const auto opened = handle(info->fh);
  const pid_t thread = fuse_req_ctx(request)->pid;
  const auto reply = defer(request, opened->mode.is_direct);
  if (const auto& file = opened->inode.file) {
    if (!adviser.is_helper(opened->process)) {
      if (!opened->mode.is_direct) adviser.note_read(*file, offset);
      // Threads of other PID namespaces have no id here, but each rank has a handle of its own.
      if (file->reader->file().computed())
        setup_.engine.pieces.note_reader(thread != 0 ? thread : ~info->fh, Moment::clock::now());
    }
    file->reader->read(offset, size, reply);
  } else {
    const std::string_view text = opened->text;
    reply->send(std::array{bytes_of(text.substr(std::min<size_t>(offset, text.size()), size))});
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
    status.st_ino = entry.serial;
    status.st_mode = type_bits(entry.kind);
    const size_t length = fuse_add_direntry(request, buffer.data() + used, size - used,
                                            entry.name.c_str(), &status, offset + 1);
    if (length > size - used) break;
    used += length;
  }
  fuse_reply_buf(request, buffer.data(), used);
}

void Operations::ioctl(fuse_req_t request, fuse_ino_t number, unsigned command, void* /*argument*/,
                       fuse_file_info* info, unsigned /*flags*/, const void* in, size_t in_size,
                       size_t /*out_size*/) {
  if (number == Tree::kRoot &&
      (command == kIdentifyCommand || command == kReloadCommand || command == kRestartCommand))
    return control(request, command);
  const auto opened = handle(info->fh);
  if (!opened->inode.file || !setup_.options.passthrough || in_size != _IOC_SIZE(command) ||
      (command != kFindRunCommand && command != kReportSharingCommand))
    return refuse(request, ENOTTY);
  share(request, command, *opened, {static_cast<const std::byte*>(in), in_size});
}

void Operations::share(fuse_req_t request, unsigned command, const Handle& opened,
                       ConstBytes message) {
  if (command == kReportSharingCommand) {
    count_sharing(copy_of<SharingReport>(message), opened.inode.view->stats());
    fuse_reply_ioctl(request, 0, nullptr, 0);
    return;
  }
  const auto query = copy_of<RunQuery>(message);
  const auto answer = [this, query, inode = opened.inode, process = opened.process,
                       reply = defer(request)](const SharedRun& run, const Backing& backing) {
    // The library checks each of its reads, but nothing can check a mapping's.
    if (run.length > 0 && query.alignment > 1) direct_readers.note(inode, process, backing);
    reply->answer(fuse_reply_ioctl, 0, &run, sizeof run);
  };
  find_shared_run(setup_.engine, opened.inode.file->reader, opened.mode, query, answer);
}

void Operations::control(fuse_req_t request, unsigned command) {
  ControlAnswer answer{static_cast<uint64_t>(setup_.keeper.header().keeper_pid),
                       own_pid_namespace(), 0};
  if (command != kIdentifyCommand) {
    const uid_t caller = fuse_req_ctx(request)->uid;
    if (caller != 0 && caller != ::geteuid()) return refuse(request, EPERM);
    answer.request =
        command == kReloadCommand ? setup_.reloader.request() : setup_.keeper.request_restart();
  }
  fuse_reply_ioctl(request, 0, &answer, sizeof answer);
}

}  // namespace graftfs
