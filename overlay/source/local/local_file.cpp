#include "overlay/source/local/local_file.h"

#include <fcntl.h>
#include <unistd.h>

#include "overlay/source/file_hash.h"
#include "overlay/source/local/change_detector.h"
#include "overlay/source/local/local_identity.h"

namespace graftfs {
namespace {

File open_regular_file(const Path& path, const std::string& label) {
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
  if (!S_ISREG(file.status().st_mode)) fail("{}: not a regular file", label);
  return file;
}

// What graftfs shows belongs to its own user and group.
mode_t shown_mode(const struct stat& status) {
  const bool for_others = (status.st_mode & S_IROTH) != 0;
  const bool for_group =
      (status.st_mode & S_IRGRP) != 0 && (for_others || status.st_gid == ::getegid());
  return S_IRUSR | (for_group ? S_IRGRP : 0) | (for_others ? S_IROTH : 0);
}

SourceFile::Facts local_facts(std::string name, std::string label, const struct stat& status,
                              const LocalIdentity& identity) {
  return {.name = std::move(name),
          .label = std::move(label),
          .size = static_cast<uint64_t>(status.st_size),
          .mode = shown_mode(status),
          .identity = identity.digest,
          .device = status.st_dev,
          .ends_with_mount = identity.scope == IdentityScope::ThisMount};
}

[[noreturn]] void fail_changed(const SourceFile& file) {
  fail("{}: changed in place since it was opened; try again once nothing is writing to it",
       file.facts().label);
}

// Its members refer to each other, so it never moves.
struct WatchedFile {
  explicit WatchedFile(File opened) : file(std::move(opened)) {}

  const File file;
  ReadLease lease{file};
  ChangeDetector changes{file, lease};
};

class HeldFile final : public SourceFile {
 public:
  HeldFile(Facts facts, std::unique_ptr<WatchedFile> watched)
      : SourceFile(std::move(facts)), watched_(std::move(watched)) {}

  void read(uint64_t offset, Bytes out) const override {
    try {
      watched_->file.read(offset, out);
    } catch (const Error&) {
      check_unchanged();
      throw;
    }
    check_unchanged();
  }
  void page_in(ByteRange range) const override {
    watched_->file.page_in(range.offset, range.length);
  }

  void check_unchanged() const override {
    if (watched_->changes.has_changed()) fail_changed(*this);
  }
  bool is_stale() const override { return watched_->changes.poll(); }
  std::optional<int64_t> write_stamp() const override {
    if (is_stale() && watched_->changes.has_writer()) return std::nullopt;
    return nanoseconds(watched_->file.status().st_ctim);
  }

  const File* local() const override { return &watched_->file; }
  ReadLease::Hold hold_still() const override { return watched_->lease.hold(); }

 private:
  std::unique_ptr<WatchedFile> watched_;
};

class UnheldFile final : public SourceFile {
 public:
  UnheldFile(Facts facts, Path path, const struct stat& status)
      : SourceFile(std::move(facts)),
        path_(std::move(path)),
        modified_(nanoseconds(status.st_mtim)) {}

  void read(uint64_t offset, Bytes out) const override {
    const File file = open_regular_file(path_, facts().label);
    file.read(offset, out);
    const struct stat now = file.status();
    if (static_cast<uint64_t>(now.st_size) != facts().size || nanoseconds(now.st_mtim) != modified_)
      fail_changed(*this);
  }

 private:
  Path path_;
  int64_t modified_;
};

}  // namespace

SourceFilePtr open_local_file(const Path& path, std::string name, std::string label,
                              const LocalFileOptions& options) {
  File file = open_regular_file(path, label);
  if (!options.holds_open) {
    const struct stat status = file.status();
    const LocalIdentity identity = local_identity(file, status, FileSystem::of(file));
    return std::make_shared<UnheldFile>(
        local_facts(std::move(name), std::move(label), status, identity), path, status);
  }
  auto watched = std::make_unique<WatchedFile>(std::move(file));
  const struct stat status = watched->changes.first_status();
  wait_for_next_tick(watched->file, status);
  const LocalIdentity identity =
      local_identity(watched->file, status, watched->changes.file_system());
  SourceFilePtr held = std::make_shared<HeldFile>(
      local_facts(std::move(name), std::move(label), status, identity), std::move(watched));
  if (identity.scope == IdentityScope::Nowhere)
    held->identify_by(file_sha256(*held, identity.recurs ? options.cache.get() : nullptr));
  return held;
}

}  // namespace graftfs
