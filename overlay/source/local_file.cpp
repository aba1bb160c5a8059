#include "overlay/source/local_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <mutex>

#include "codec/error.h"
#include "codec/safetensors.h"
#include "overlay/source/write_watch.h"
#include "overlay/support/buffer.h"

namespace graftfs {
namespace {

// The device is left out, since hosts that share a file system number it differently.
Digest local_identity(const File& file, const struct stat& status) {
  const auto size = static_cast<uint64_t>(status.st_size);
  uint64_t header = 0;
  if (size >= sizeof header) file.read(0, std::as_writable_bytes(std::span(&header, 1)));
  Buffer start(std::min(size, header <= kMaxHeaderBytes ? sizeof header + header : 4 * kKiB));
  file.read(0, start.bytes());
  return Hasher()
      .add("local")
      .add(status.st_ino)
      .add(size)
      .add(nanoseconds(status.st_ctim))
      .add(nanoseconds(status.st_mtim))
      .update(start.bytes())
      .finish();
}

// What graftfs shows belongs to its own user and group.
mode_t shown_mode(const struct stat& status) {
  const bool for_others = (status.st_mode & S_IROTH) != 0;
  const bool for_group =
      (status.st_mode & S_IRGRP) != 0 && (for_others || status.st_gid == ::getegid());
  return S_IRUSR | (for_group ? S_IRGRP : 0) | (for_others ? S_IROTH : 0);
}

class LocalFile final : public SourceFile {
 public:
  LocalFile(File file, const struct stat& status, std::string name, std::string label)
      : SourceFile({std::move(name), std::move(label), static_cast<uint64_t>(status.st_size),
                    shown_mode(status), local_identity(file, status), std::nullopt}),
        file_(std::move(file)),
        watch_(file_),
        lease_(file_),
        known_(status),
        known_place_(place()),
        known_change_time_(nanoseconds(status.st_ctim)) {}

  void read(uint64_t offset, Bytes out) const override {
    file_.read(offset, out);
    check_unchanged();
  }

  void check_unchanged() const override {
    if (!changed_ && nanoseconds(file_.status().st_ctim) == known_change_time_) return;
    const std::lock_guard lock(mutex_);
    if (!changed_) changed_ = !accept_new_status();
    if (changed_)
      fail("{}: changed in place since it was opened; reload or mount again", facts().label);
  }

  const File* local() const override { return &file_; }
  ReadLease::Hold hold_still() const override { return lease_.hold(); }

 private:
  // The kernel's name for the open file, which follows renames and shows deletion.
  Path place() const {
    std::error_code ignored;
    return std::filesystem::read_symlink(fmt::format("/proc/self/fd/{}", file_.fd()), ignored);
  }

  // A new change time is harmless only if something other than a write explains it.
  bool accept_new_status() const {
    // Renames and unlinks set the time before the new name shows. They hold the folder's lock
    // for that long, so listing the folder waits them out.
    struct stat now = file_.status();
    if (nanoseconds(now.st_ctim) == known_change_time_) return true;
    std::error_code ignored;
    const std::filesystem::directory_iterator listing(known_place_.parent_path(), ignored);
    now = file_.status();
    const Path now_place = place();
    const bool explained = now.st_nlink != known_.st_nlink || now_place != known_place_ ||
                           now.st_mode != known_.st_mode || now.st_uid != known_.st_uid ||
                           now.st_gid != known_.st_gid;
    if (!explained || now.st_size != known_.st_size ||
        nanoseconds(now.st_mtim) != nanoseconds(known_.st_mtim) || watch_.saw_write()) {
      return false;
    }
    known_ = now;
    known_place_ = now_place;
    known_change_time_ = nanoseconds(now.st_ctim);
    return true;
  }

  File file_;
  WriteWatch watch_;
  mutable ReadLease lease_;
  mutable std::mutex mutex_;
  mutable struct stat known_;
  mutable Path known_place_;
  mutable std::atomic<int64_t> known_change_time_;
  mutable std::atomic<bool> changed_ = false;
};

}  // namespace

SourceFilePtr open_local_file(const Path& path, std::string name, std::string label) {
  // Without O_NONBLOCK, a pipe in place of a file would hang here.
  const int fd = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0 && errno == ENOENT) {
    std::error_code not_a_link;
    const Path target = std::filesystem::read_symlink(path, not_a_link);
    if (not_a_link) fail("{}: the file is missing", label);
    fail("{}: a broken symlink to {}", label, target.native());
  }
  if (fd < 0) fail_errno(label, "open");
  File file = File::adopt(fd, path);
  const struct stat status = file.status();
  if (!S_ISREG(status.st_mode)) fail("{}: not a regular file", label);
  return std::make_shared<LocalFile>(std::move(file), status, std::move(name), std::move(label));
}

}  // namespace graftfs
