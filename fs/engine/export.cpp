#include "fs/engine/export.h"

#include <fcntl.h>
#include <sys/file.h>

#include <future>

#include "base/parallel.h"
#include "base/progress.h"
#include "fs/engine/materialize.h"

namespace graftfs {
namespace {

constexpr std::string_view kStagingName = ".graftfs-export";

std::vector<Path> entries_of(const Path& folder) {
  return {std::filesystem::directory_iterator(folder), std::filesystem::directory_iterator()};
}

// Where files gather until all are written. Unless published, it leaves nothing behind.
class Staging {
 public:
  // A folder that exists may be a mount point, which no rename can replace.
  explicit Staging(const Path& target)
      : target_(target),
        inside_(std::filesystem::exists(target)),
        path_(inside_ ? target / kStagingName
                      : target.parent_path() /
                            fmt::format(".{:.200}{}", target.filename().native(), kStagingName)) {
    for (Path above = path_.parent_path(); !std::filesystem::exists(above);
         above = above.parent_path())
      created_.push_back(above);
    std::error_code error;
    std::filesystem::create_directories(path_, error);
    if (error) fail("{}: cannot create: {}", target.native(), error.message());
    lock_ = File(path_, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    if (::flock(lock_.fd(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
      fail("{}: another export is writing to it", target.native());
    // What an export that was killed has left.
    for (const Path& stale : entries_of(path_)) std::filesystem::remove_all(stale);
  }

  ~Staging() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
    for (const Path& moved : moved_) std::filesystem::remove_all(moved, ignored);
    for (const Path& folder : created_) std::filesystem::remove(folder, ignored);
  }

  const Path& path() const { return path_; }

  void publish(bool as_one_file) {
    check_export_folder(target_);
    if (as_one_file) {
      std::filesystem::rename(entries_of(path_).at(0), target_);
    } else if (inside_) {
      for (const Path& entry : entries_of(path_))
        std::filesystem::rename(entry, moved_.emplace_back(target_ / entry.filename()));
    } else {
      std::filesystem::rename(path_, target_);
    }
    moved_.clear();
    created_.clear();
  }

 private:
  Path target_;
  bool inside_;
  Path path_;
  File lock_;
  std::vector<Path> created_, moved_;
};

// Runs `write` while another thread keeps syncing. A disk with a cache of its own, as virtual ones
// have, would otherwise start to flush only once all is computed.
void while_syncing(const File& out, const std::function<void()>& write) {
  constexpr auto kPause = std::chrono::milliseconds(20);
  std::promise<void> ending;
  const std::future<void> ended = ending.get_future();
  // Without a second thread, these run in turn.
  parallel_for(2, 2, [&](size_t task) {
    if (task == 0) {
      const std::promise<void> own = std::move(ending);  // Its end wakes the other task.
      return write();
    }
    while (ended.wait_for(kPause) == std::future_status::timeout) out.sync();
  });
}

}  // namespace

void check_export_folder(const Path& folder) {
  if (!std::filesystem::exists(std::filesystem::symlink_status(folder))) return;
  if (!std::filesystem::is_directory(folder))
    fail("{}: it exists and is not a folder; export replaces nothing", folder.native());
  for (const Path& entry : entries_of(folder)) {
    if (entry.filename() != kStagingName)
      fail("{}: the folder is not empty; export needs a new or empty one", folder.native());
  }
}

void export_plan(Engine& engine, const Plan& plan, const Path& folder,
                 const ExportOptions& options) {
  check_export_folder(folder);
  for (const Path& input : plan.inputs) {
    if (is_within(folder, input) || is_within(input, folder))
      fail("{}: it overlaps the input {}", folder.native(), input.native());
  }
  uint64_t total = 0;
  for (const ViewFilePtr& file : all_files(plan)) total += file->size;

  Staging staging(folder);
  Progress progress("exporting", total);
  const Advance advance = [&](uint64_t bytes) {
    options.poll();
    progress.advance(bytes);
  };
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
        const File out(path, O_WRONLY | O_CREAT | O_EXCL, file->mode | S_IWUSR);
        while_syncing(out, [&] { write_whole(engine, file, out, advance); });
        written.push_back(path);
      }
    }
  }
  if (options.finish) options.finish(staging.path());
  // After a power cut, a file under its final name must not turn out to hold zeros.
  constexpr unsigned kSyncThreads = 8;
  parallel_for(written.size(), kSyncThreads, [&](size_t i) { File(written[i], O_RDONLY).sync(); });
  options.poll();
  staging.publish(options.as_one_file);
}

}  // namespace graftfs
