#include "fs/batch/export.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>
#include <future>
#include <set>
#include <vector>

#include "base/digest.h"
#include "base/file.h"
#include "base/log.h"
#include "base/mount_table.h"
#include "base/parallel.h"
#include "base/progress.h"
#include "base/text.h"
#include "fs/batch/batch.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

namespace stdfs = std::filesystem;

// In the staging folder, a link to "old" or "new".
constexpr std::string_view kCurrent = "current";

std::vector<Path> entries_of(const Path& folder) {
  return {stdfs::directory_iterator(folder), stdfs::directory_iterator()};
}

// Relative to the folder, and each before what it holds. The staging folder is left out.
std::vector<Path> tree_of(const Path& folder) {
  std::vector<Path> paths;
  for (stdfs::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
    if (Path path = entry->path().lexically_relative(folder); path != kStagingName)
      paths.push_back(std::move(path));
    else
      entry.disable_recursion_pending();
  }
  return paths;
}

bool is_real_folder(const Path& path) { return stdfs::is_directory(stdfs::symlink_status(path)); }

bool exchange_paths(const Path& one, const Path& other) {
  return ::syscall(__NR_renameat2, AT_FDCWD, one.c_str(), AT_FDCWD, other.c_str(),
                   RENAME_EXCHANGE) == 0;
}

// The new folder must be open to the same people as the old, and pass the same rights to its files.
void copy_access(const Path& from, const Path& to) {
  const struct stat status = File(from, O_PATH).status();
  if (::chown(to.c_str(), status.st_uid, status.st_gid) != 0)
    std::ignore = ::chown(to.c_str(), -1, status.st_gid);
  ::chmod(to.c_str(), status.st_mode | S_IRWXU);
  for (const char* name : {"system.posix_acl_access", "system.posix_acl_default"}) {
    std::array<char, 4 * kKiB> list{};
    if (const ssize_t size = ::getxattr(from.c_str(), name, list.data(), list.size()); size > 0)
      ::setxattr(to.c_str(), name, list.data(), size, 0);
  }
}

File lock_staging(const Path& root, const Path& target) {
  File lock(root, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
  if (::flock(lock.fd(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    fail("{}: another export is writing to it", target.native());
  return lock;
}

// The text of the link that stands for `path` while the exports are switched.
Path switch_link(const Path& path) {
  return (Path(kStagingName) / kCurrent / path).lexically_relative(Path(".") / path.parent_path());
}

// Puts the files of the side that is current in place of their links.
void end_switch(const Path& target) {
  const Path current = target / kStagingName / kCurrent;
  if (!stdfs::is_symlink(current)) return;
  const std::vector<Path> paths = tree_of(target);
  for (auto path = paths.rbegin(); path != paths.rend(); ++path) {
    std::error_code ignored;
    const bool is_kept = stdfs::exists(stdfs::symlink_status(current / *path, ignored));
    if (stdfs::read_symlink(target / *path, ignored) == switch_link(*path))
      is_kept ? stdfs::rename(current / *path, target / *path)
              : void(stdfs::remove(target / *path));
    else if (!is_kept)
      ::rmdir((target / *path).c_str());
  }
  stdfs::remove(current);
}

// Where an export's files gather until all are written. Unless published, it leaves nothing behind.
// Wherever the process is killed, a target that is being replaced reads as the old export or the
// new.
class Staging {
 public:
  // `replaces` says that the target has content, which may be replaced.
  Staging(const Path& target, bool replaces)
      : target_(target),
        is_folder_(stdfs::is_directory(target)),
        replaces_(replaces && is_folder_) {
    const Path above = target.parent_path();
    const bool may_exchange =
        replaces_ && !find_mount(target) && ::access(above.c_str(), W_OK) == 0;
    for (Path missing = above; !stdfs::exists(missing); missing = missing.parent_path())
      created_.push_back(missing);
    if (std::error_code ignored; may_exchange && stdfs::exists(target / kStagingName, ignored)) {
      take(target / kStagingName);  // Another export may be at work there.
      remove_root();
    }
    take(is_folder_ && !may_exchange
             ? target / kStagingName
             : above / fmt::format(".{:.200}{}", target.filename().native(), kStagingName));
    try {
      if (may_exchange) copy_access(target, path());
      if (replaces_) require_safe_swap();
    } catch (...) {
      remove_root();
      throw;
    }
  }

  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  ~Staging() {
    try {
      if (root_.parent_path() == target_) end_switch(target_);
      remove_root();
    } catch (const std::exception& error) {
      logger().warn("{}: some of its files are links into {}, which the next export mends: {}",
                    target_.native(), root_.native(), describe(error));
    }
    std::error_code ignored;
    for (const Path& folder : created_) stdfs::remove(folder, ignored);
  }

  Path path() const { return root_ / "new"; }

  void publish(bool as_one_file) {
    if (!is_folder_)
      stdfs::rename(as_one_file ? entries_of(path()).at(0) : path(), target_);
    else if (!replaces_)
      move_into_empty();
    else if (root_.parent_path() == target_ || !exchange_paths(path(), target_))
      switch_by_links();
    created_.clear();
  }

 private:
  void take(const Path& root) {
    std::error_code error;
    stdfs::create_directories(root_ = root, error);
    if (error) fail("{}: cannot create: {}", target_.native(), error.message());
    lock_ = lock_staging(root_, target_);
    // A killed export may have left files here.
    for (const Path& stale : entries_of(root_)) stdfs::remove_all(stale);
    stdfs::create_directory(path());
  }

  void require_safe_swap() const {
    const Path one = root_ / "one", other = root_ / "other", link = root_ / "link";
    const File first(one, O_WRONLY | O_CREAT), second(other, O_WRONLY | O_CREAT);
    if (!(root_.parent_path() != target_ && exchange_paths(one, other)) &&
        (::symlink("one", link.c_str()) != 0 || ::link(one.c_str(), (root_ / "hard").c_str()) != 0))
      fail(
          "{}: on this file system, --force cannot replace all files at once; export to a new "
          "folder",
          target_.native());
  }

  // A mount point or a folder on NFS cannot be exchanged. So each old and each new name first
  // becomes a link through one further link, which leads to the old files. One rename then turns
  // that to the new ones. The destructor ends the switch, on whichever side it has got to.
  void switch_by_links() {
    if (root_ != target_ / kStagingName) {
      stdfs::rename(root_, target_ / kStagingName);
      root_ = target_ / kStagingName;
    }
    const auto put_link = [&](const Path& text, const Path& place) {
      stdfs::create_symlink(text, root_ / "next");
      stdfs::rename(root_ / "next", place);
    };
    std::set<Path> files;
    stdfs::create_directory(root_ / "old");
    for (const Path& old : tree_of(target_)) {
      if (is_real_folder(target_ / old)) {
        stdfs::create_directory(root_ / "old" / old);
      } else {
        stdfs::create_hard_link(target_ / old, root_ / "old" / old);
        files.insert(old);
      }
    }
    put_link("old", root_ / kCurrent);
    for (const Path& fresh : tree_of(path())) {
      if (!is_real_folder(path() / fresh))
        files.insert(fresh);
      else if (!is_real_folder(target_ / fresh) && ::mkdir((target_ / fresh).c_str(), 0777) != 0)
        fail_errno(target_ / fresh, "make a folder of");
    }
    for (const Path& file : files) put_link(switch_link(file), target_ / file);
    put_link("new", root_ / kCurrent);
  }

  void move_into_empty() const {
    const std::vector<Path> entries = entries_of(path());
    for (size_t done = 0; done < entries.size(); ++done) {
      if (::rename(entries[done].c_str(), (target_ / entries[done].filename()).c_str()) == 0)
        continue;
      const int error = errno;
      for (size_t undone = 0; undone < done; ++undone)
        stdfs::remove_all(target_ / entries[undone].filename());
      errno = error;
      fail_errno(entries[done], "move");
    }
  }

  // Whatever cannot be removed is renamed, so that it does not block the next export.
  void remove_root() const {
    std::error_code error, ignored;
    stdfs::remove_all(root_, error);
    if (!error) return;
    const Path rest = fmt::format("{}-{:.8}", root_.native(), to_hex(random_digest()));
    stdfs::rename(root_, rest, ignored);
    logger().warn("some old files could not be removed ({}), and are in {}", error.message(),
                  (ignored ? root_ : rest).native());
  }

  const Path target_;
  const bool is_folder_, replaces_;
  Path root_;  // Lies beside the target, or inside it if no rename can replace the target.
  File lock_;
  std::vector<Path> created_;
};

// Runs `write` while another thread keeps syncing. A disk with a cache of its own, as virtual ones
// have, would otherwise start to flush only once all is computed.
void while_syncing(const std::vector<File>& outs, const std::function<void()>& write) {
  constexpr auto kPause = std::chrono::milliseconds(20);
  std::promise<void> ending;
  const std::future<void> ended = ending.get_future();
  // Without a second thread, these run in turn.
  parallel_for(2, 2, [&](size_t task) {
    if (task == 0) {
      const std::promise<void> own = std::move(ending);  // Its end wakes the other task.
      return write();
    }
    while (ended.wait_for(kPause) == std::future_status::timeout)
      for (const File& out : outs) out.sync();
  });
}

// Whether the folder passes its group or an access list on to new files.
bool is_shared_folder(const Path& folder) {
  return (File(folder, O_PATH).status().st_mode & S_ISGID) != 0 ||
         ::getxattr(folder.c_str(), "system.posix_acl_default", nullptr, 0) > 0;
}

// Private shards beside an open config are what every trainer saves, and so no news, unless the
// folder is set up for sharing. Open shards beside a private config only look loadable.
void warn_of_closed_file(const Plan& plan, const Path& folder) {
  std::map<std::string, mode_t> modes;
  std::optional<mode_t> of_all_weights;
  mode_t of_any = 0;
  for (const auto& [path, file] : files_by_path(plan)) {
    // No loader reads these, such as the private .cache of a download from the Hub.
    if (path.starts_with('.') || contains(path, "/.") || describes_training(file->path)) continue;
    const mode_t mode = modes[path] = File(folder / path, O_PATH).status().st_mode & 0777U;
    of_any |= mode;
    if (!file->tensors.empty()) of_all_weights = of_all_weights.value_or(mode) & mode;
  }
  const mode_t expected = (is_shared_folder(folder) ? of_any : of_all_weights.value_or(0)) & 0044U;
  for (const auto& [path, mode] : modes)
    if ((mode & expected) != expected)
      return logger().warn(
          "{} has mode {:o}, like an input of it, so others who can read the rest cannot load the "
          "model; {}",
          path, mode,
          stdfs::is_symlink(folder / path)
              ? "a link has its source's mode, so change that, or leave out --symlinks"
              : "--umask 022 opens all to everyone, and --umask 077 keeps all private");
}

}  // namespace

void mend_killed_export(const Path& target) {
  if (std::error_code ignored; !stdfs::is_symlink(target / kStagingName / kCurrent, ignored))
    return;
  const File lock = lock_staging(target / kStagingName, target);
  end_switch(target);
}

void export_plan(Engine& engine, const Plan& plan, const Path& folder,
                 const ExportOptions& options) {
  uint64_t total = 0;
  for (const ViewFilePtr& file : all_files(plan)) total += file->size;

  const bool replaces = options.replaces && is_occupied(folder);
  Staging staging(folder, replaces);
  Progress progress("exporting", total);
  const Advance advance = [&](uint64_t bytes) {
    options.poll();
    progress.advance(bytes);
  };
  std::vector<ViewFilePtr> files;
  std::vector<Path> written;
  for (const View& view : plan.views) {
    std::filesystem::create_directories(staging.path() / view.folder);
    for (const ViewFilePtr& file : view.files) {
      const Path path = staging.path() / view.path_of(*file);
      std::filesystem::create_directories(path.parent_path());
      if (const auto target = options.symlinks ? file->link_target() : std::nullopt) {
        std::filesystem::create_symlink(*target, path);
        advance(file->size);
      } else {
        files.push_back(file);
        written.push_back(path);
      }
    }
  }
  for (const std::vector<size_t>& group : groups_sharing_reads(files)) {
    std::vector<ViewFilePtr> together;
    std::vector<File> outs;
    for (const size_t i : group) {
      together.push_back(files[i]);
      outs.emplace_back(written[i], O_WRONLY | O_CREAT | O_EXCL,
                        options.ignores_modes ? 0666 : files[i]->mode | S_IWUSR);
    }
    while_syncing(outs, [&] { write_whole(engine, together, outs, advance); });
  }
  if (options.finish) options.finish(staging.path());
  // After a power cut, a file under its final name must not turn out to hold zeros.
  constexpr unsigned kSyncThreads = 8;
  parallel_for(written.size(), kSyncThreads, [&](size_t i) { File(written[i], O_RDONLY).sync(); });
  options.poll();
  warn_of_closed_file(plan, staging.path());
  // Something may have been saved there meanwhile.
  check_export_place(folder, replaces, options.as_one_file, plan);
  staging.publish(options.as_one_file);
}

}  // namespace graftfs
