#include "overlay/source/local/local_file.h"

#include <fcntl.h>
#include <sys/inotify.h>
#include <unistd.h>

#include <mutex>
#include <set>

#include "overlay/source/file_hash.h"
#include "overlay/source/local/change_detector.h"
#include "overlay/source/local/file_system.h"
#include "overlay/source/local/read_lease.h"

namespace graftfs {
namespace {

// The kernel has one watch for a file, however many plans have opened it.
struct KeptWatches {
  std::mutex mutex;
  std::multiset<int> held;
};

KeptWatches& kept_watches() {
  // Never destroyed, since a file may be let go as the process ends.
  static KeptWatches& watches = *new KeptWatches;
  return watches;
}

// Gives the number of the watch that the file has, if it has one.
int watch_for_first_write(const FileKeeper& keeper, const File& file) {
  return ::inotify_add_watch(keeper.inotify().fd(), file.proc_path().c_str(),
                             IN_MODIFY | IN_CLOSE_WRITE | IN_ONESHOT | IN_MASK_ADD);
}

// A lease belongs to the open file, so one on the keeper's would outlive a server that dies. Only
// a file that this user may no longer open is shared with it.
File open_anew(const File& file) {
  const int fd = ::open(file.proc_path().c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  return File::adopt(fd >= 0 ? fd : ::fcntl(file.fd(), F_DUPFD_CLOEXEC, 0), file.path());
}

// A source as the keeper holds it while this lives: open, and watched for a first write. The watch
// ends with that write, so whether it is still there tells a successor what happened while no
// server ran, and nobody has to read an event.
class KeptFile {
 public:
  struct Ticket {
    uint64_t id;
    int watch;  // Negative if there is none.
  };
  using Writers = ReadLease::Writers;

  // Call it before the file's status is first taken.
  KeptFile(std::shared_ptr<FileKeeper> keeper, const File& file)
      : keeper_(std::move(keeper)), ticket_{keeper_->keep(open_anew(file)), -1} {
    const std::lock_guard lock(kept_watches().mutex);
    kept_watches().held.insert(ticket_.watch = watch_for_first_write(*keeper_, file));
  }

  // Takes over what a predecessor kept.
  KeptFile(std::shared_ptr<FileKeeper> keeper, Ticket ticket)
      : keeper_(std::move(keeper)), ticket_(ticket) {
    const std::lock_guard lock(kept_watches().mutex);
    kept_watches().held.insert(ticket_.watch);
  }

  KeptFile(const KeptFile&) = delete;
  KeptFile& operator=(const KeptFile&) = delete;

  ~KeptFile() {
    keeper_->drop(ticket_.id);
    KeptWatches& watches = kept_watches();
    const std::lock_guard lock(watches.mutex);
    watches.held.erase(watches.held.find(ticket_.watch));
    if (keeper_->may_drop() && !watches.held.contains(ticket_.watch))
      ::inotify_rm_watch(keeper_->inotify().fd(), ticket_.watch);
  }

  Ticket ticket() const { return ticket_; }

  // Throws if the keeper does not have it.
  static File open(FileKeeper& keeper, Ticket ticket, const Path& path) {
    const File kept = keeper.fetch(ticket.id, path);
    if (!kept) fail("{}: the keeper no longer has it open", path.native());
    return open_anew(kept);
  }

  // Whether this host has written the file, or closed it after opening it for that, since it was
  // kept.
  static Writers writers(const FileKeeper& keeper, Ticket ticket, const File& file) {
    const int watch = ticket.watch < 0 ? -1 : watch_for_first_write(keeper, file);
    if (watch < 0) return Writers::Unknown;
    return watch == ticket.watch ? Writers::None : Writers::Some;
  }

 private:
  std::shared_ptr<FileKeeper> keeper_;
  Ticket ticket_;
};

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
  HeldFile(Facts facts, std::unique_ptr<WatchedFile> watched, std::shared_ptr<Journal> journal)
      : SourceFile(std::move(facts)), watched_(std::move(watched)), journal_(std::move(journal)) {}

  const ChangeDetector& changes() const { return watched_->changes; }
  // A successor cannot always tell that another host has written the file, so the keeper drops it
  // once it has changed.
  void withhold_once_changed(std::shared_ptr<FileKeeper> keeper, uint64_t id) {
    if (!changes().file_system().is_local)
      withhold_ = [keeper = std::move(keeper), id] { keeper->drop(id); };
  }

  void read(uint64_t offset, Bytes out) const override {
    journal_->read(*this, offset, out, [&] {
      try {
        watched_->file.read(offset, out);
      } catch (const Error&) {
        check_unchanged();
        throw;
      }
      check_unchanged();
    });
  }
  void page_in(ByteRange range) const override {
    watched_->file.page_in(range.offset, range.length);
  }

  void check_unchanged() const override {
    if (noted(watched_->changes.has_changed())) fail_changed(*this);
  }
  bool is_stale() const override { return noted(watched_->changes.poll()); }
  std::optional<int64_t> write_stamp() const override {
    if (is_stale() && watched_->changes.has_writer()) return std::nullopt;
    return watched_->file.change_time();
  }

  const File* local() const override { return &watched_->file; }
  ReadLease::Hold hold_still() const override { return watched_->lease.hold(); }

 private:
  bool noted(bool has_changed) const {
    if (has_changed && withhold_) std::call_once(withheld_, withhold_);
    return has_changed;
  }

  std::unique_ptr<WatchedFile> watched_;
  std::shared_ptr<Journal> journal_;
  std::function<void()> withhold_;
  mutable std::once_flag withheld_;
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

std::shared_ptr<HeldFile> hold_file(File file, std::string name, std::string label,
                                    const LocalFileOptions& options) {
  auto watched = std::make_unique<WatchedFile>(std::move(file));
  const struct stat status = watched->changes.first_status();
  wait_for_next_tick(watched->file, status);
  const LocalIdentity identity =
      local_identity(watched->file, status, watched->changes.file_system());
  auto held =
      std::make_shared<HeldFile>(local_facts(std::move(name), std::move(label), status, identity),
                                 std::move(watched), options.journal);
  if (identity.scope == IdentityScope::Nowhere)
    held->identify_by(file_sha256(*held, identity.recurs ? options.cache.get() : nullptr));
  return held;
}

// What the journal has of a file that was opened.
Json record_of(const HeldFile& file, KeptFile::Ticket ticket) {
  const SourceFile::Facts& facts = file.facts();
  const ChangeDetector::Sighting seen = file.changes().first_sighting();
  return Json::array({ticket.id, ticket.watch, seen.size, seen.modified, seen.changed,
                      seen.metadata, facts.mode, facts.identity, facts.sha256.has_value(),
                      facts.device, facts.ends_with_mount});
}

std::shared_ptr<HeldFile> take_over_file(const Json& record, const Path& path,
                                         SourceFile::Facts facts,
                                         const std::shared_ptr<Journal>& journal) {
  KeptFile::Ticket ticket{};
  ChangeDetector::Sighting seen{};
  bool is_hashed = false;
  from_list(record, ticket.id, ticket.watch, seen.size, seen.modified, seen.changed, seen.metadata,
            facts.mode, facts.identity, is_hashed, facts.device, facts.ends_with_mount);
  facts.size = seen.size;
  if (is_hashed) facts.sha256 = facts.identity;
  const std::shared_ptr<FileKeeper> keeper = journal->keeper();
  auto watched = std::make_unique<WatchedFile>(KeptFile::open(*keeper, ticket, path));
  journal->hold(ticket.id, [&] { return std::make_shared<KeptFile>(keeper, ticket); });
  watched->changes.continue_from(seen,
                                 [&] { return KeptFile::writers(*keeper, ticket, watched->file); });
  return std::make_shared<HeldFile>(std::move(facts), std::move(watched), journal);
}

// An error is recorded too, since a plan may do without the file.
SourceFilePtr open_kept_file(const Path& path, const std::string& name, const std::string& label,
                             const LocalFileOptions& options) {
  Journal& journal = *options.journal;
  std::shared_ptr<HeldFile> held;
  const Json record = journal.recall({"file", path.native(), label}, [&]() -> Json {
    try {
      File file = open_regular_file(path, label);
      const auto kept = std::make_shared<const KeptFile>(journal.keeper(), file);
      held = hold_file(std::move(file), name, label, options);
      journal.hold(kept->ticket().id, [&] { return std::shared_ptr<const void>(kept); });
      return record_of(*held, kept->ticket());
    } catch (const OutOfDescriptors&) {
      throw;
    } catch (const Error& error) {
      return error.what();
    }
  });
  if (record.is_string()) throw Error(record.get<std::string>());
  if (!held) held = take_over_file(record, path, {name, label}, options.journal);
  held->withhold_once_changed(journal.keeper(), record.at(0));
  return held;
}

}  // namespace

SourceFilePtr open_local_file(const Path& path, std::string name, std::string label,
                              const LocalFileOptions& options) {
  if (options.journal->keeper()) return open_kept_file(path, name, label, options);
  File file = open_regular_file(path, label);
  if (options.holds_open)
    return hold_file(std::move(file), std::move(name), std::move(label), options);
  const struct stat status = file.status();
  const LocalIdentity identity = local_identity(file, status, FileSystem::of(file));
  return std::make_shared<UnheldFile>(
      local_facts(std::move(name), std::move(label), status, identity), path, status);
}

}  // namespace graftfs
