#include "fs/batch/real_files.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/log.h"
#include "base/progress.h"
#include "base/text.h"
#include "base/threads.h"
#include "overlay/source/local/file_system.h"
#include "overlay/source/local/read_lease.h"

namespace graftfs {
namespace {

// An owner could change the mode, and root ignores it.
bool is_beyond_writing(const Path& path) {
  if (::access(path.c_str(), W_OK) == 0) return false;
  return errno == EROFS || (errno == EACCES && File(path, O_PATH).status().st_uid != ::geteuid());
}

bool clone_file(const File& from, const Path& place, mode_t mode) {
  if (::ioctl(File(place, O_WRONLY | O_CREAT | O_EXCL, mode).fd(), FICLONE, from.fd()) == 0)
    return true;
  ::unlink(place.c_str());
  return false;
}

// A save in the same tick of the clock would otherwise leave the time as it is.
void backdate(const Path& file) {
  std::filesystem::last_write_time(
      file, std::filesystem::last_write_time(file) - std::chrono::seconds(2));
}

void make_read_only(const Path& folder) {
  namespace stdfs = std::filesystem;
  constexpr auto kReadOnly = stdfs::perms::owner_read | stdfs::perms::owner_exec;
  for (const stdfs::directory_entry& entry : stdfs::recursive_directory_iterator(folder))
    if (!entry.is_symlink() && entry.is_directory()) stdfs::permissions(entry, kReadOnly);
  stdfs::permissions(folder, kReadOnly);
}

}  // namespace

// A finished file of the cache with a second name in the folder of `run`. Root can write through
// that name, so the file is lent to one run at a time, and a lease makes a writer wait until the
// cache has another copy. For one thread at a time.
class LentShard {
 public:
  // Null if another process uses the file, or it cannot be linked to `place`.
  // A later process sees that the file has a second name, and so does not share it.
  static std::unique_ptr<LentShard> lend(Cache& cache, const CacheJob& job,
                                         std::shared_ptr<const FinishedShard> shard,
                                         const Path& place) try {
    if (!shard->may_be_shared() || cache.is_used_elsewhere(job.shard->key())) return nullptr;
    // The reader of an earlier run may still have it mapped. NFS refuses a lease for reasons of its
    // own.
    if (FileSystem::of(shard->file()).is_local && ReadLease(shard->file()).has_other_users())
      return nullptr;
    auto lent = std::make_unique<LentShard>(job, std::move(shard), place);
    const bool is_alone =
        lent->shard_->file().status().st_nlink == 2 && !cache.is_used_elsewhere(job.shard->key());
    return is_alone ? std::move(lent) : nullptr;
  } catch (const Error& error) {
    logger().debug("{}", error.what());
    return nullptr;
  }

  LentShard(const CacheJob& job, std::shared_ptr<const FinishedShard> shard, const Path& place)
      : job_(job), shard_(std::move(shard)), hold_(lease_.hold()) {
    add_name(place);
  }

  // Removes the names that it added, unless someone has written through them.
  ~LentShard() {
    try {
      if (shard_->look() == FinishedShard::Trust::Damaged) return;
      shard_->change_metadata([&] {
        for (const Path& place : places_) {
          ::chmod(place.parent_path().c_str(), 0700);
          if (leads_to(place, shard_->file())) ::unlink(place.c_str());
        }
        if (shard_->file().status().st_nlink == 1) ::fchmod(shard_->file().fd(), 0600);
      });
      // The command has moved or linked it elsewhere, so it is the user's now.
      if (shard_->file().status().st_nlink > 1 && is_still_linked(shard_->file()))
        ::unlink(shard_->file().path().c_str());
    } catch (const Error& error) {
      logger().warn("{}", error.what());
    }
  }

  void add_name(const Path& place) {
    const File& file = shard_->file();
    shard_->change_metadata([&] {
      if (::link(file.path().c_str(), place.c_str()) != 0) fail_errno(place, "link");
      ::fchmod(file.fd(), job_.file->mode);
    });
    places_.push_back(place);
    if (leads_to(place, file)) return;
    ::unlink(place.c_str());
    fail("{}: it has just left the cache", job_.path);
  }

  // Call it often, since a writer is waiting.
  void serve_writer(const std::shared_ptr<Cache>& cache, unsigned threads) {
    if (!hold_ || lease_.writers() == ReadLease::Writers::None) return;
    CacheEntry& entry = *job_.shard->entry();
    try {
      Engine engine(cache, threads, Purpose::Read);
      if (entry.try_lock()) copy_into_cache(engine, entry, job_.file, [](uint64_t) {});
    } catch (const Error& error) {
      logger().warn("{} leaves the cache, since it is being written: {}", job_.path, error.what());
    }
    entry.unlock();
    if (is_still_linked(shard_->file())) ::unlink(shard_->file().path().c_str());
    hold_ = nullptr;
  }

 private:
  const CacheJob& job_;
  const std::shared_ptr<const FinishedShard> shard_;
  std::vector<Path> places_;
  ReadLease lease_{shard_->file()};
  ReadLease::Hold hold_;  // Null on a file system without leases.
};

RealFiles::RealFiles(FilesByPath files, Path folder, std::shared_ptr<Cache> cache,
                     RealFilesOptions options)
    : files_(std::move(files)),
      folder_(std::move(folder)),
      cache_(std::move(cache)),
      options_(std::move(options)) {
  FilesByPath missing;
  for (const auto& [path, file] : files_) {
    std::filesystem::create_directories((folder_ / path).parent_path());
    if (const std::optional<Path> source = source_to_link(*file)) {
      std::filesystem::create_symlink(*source, folder_ / path);
      // A bind holds on to its file, whatever becomes of the name.
      shared_.push_back(
          {path, {file->whole_source(), nullptr, options_.binds ? std::nullopt : source}, source});
      continue;
    }
    missing.emplace(path, file);
    if (!cache_->is_off() && !file->is_small())
      cached_.try_emplace(file->digest, *cache_, path, file, CacheJob::Holds::EveryByte);
  }
  try {
    fill_cache();
  } catch (...) {
    discard_unfinished();
    throw;
  }
  discard_unfinished();
  std::erase_if(missing, [&](const auto& entry) {
    const auto job = cached_.find(entry.second->digest);
    return job != cached_.end() && share_from_cache(entry.first, job->second);
  });
  write_files(missing);
  make_read_only(folder_);
}

RealFiles::~RealFiles() = default;

std::optional<Path> RealFiles::source_to_link(const ViewFile& file) const {
  const SourceFile* source = file.whole_source();
  if (source == nullptr || file.is_small() || source->local() == nullptr ||
      !is_still_linked(*source->local()))
    return std::nullopt;
  source->check_unchanged();
  Path place = std::filesystem::canonical(source->local()->path());
  if (options_.binds) return place;
  // A copy of the folder has the links, and these must outlast the cache.
  if (source->is_download()) return std::nullopt;
  const bool is_safe = is_beyond_writing(place) && is_beyond_writing(place.parent_path());
  return is_safe || options_.symlinks ? std::optional(std::move(place)) : std::nullopt;
}

void RealFiles::fill_cache() {
  std::vector<CacheJob*> jobs;
  uint64_t unchanged = 0;
  for (auto& [digest, job] : cached_) {
    jobs.push_back(&job);
    const SourceFile* source = job.file->whole_source();
    if (source != nullptr && !source->is_download() && !job.is_done()) unchanged += job.file->size;
  }
  if (unchanged >= kGiB)
    logger().info(
        "the cache takes a copy of {} of unchanged files, once, since the command could write to "
        "them through links; --symlinks takes that risk",
        human_size(unchanged));
  warn_of_passing_identity(jobs);
  Engine engine(cache_, options_.threads, Purpose::Warm);
  finish_jobs(engine, jobs, Refusals::Record, options_.poll);
  for (const CacheJob* job : jobs)
    if (!job->refusal.empty())
      return logger().warn("{}; until then, each run writes it anew, in {}", job->refusal,
                           folder_.parent_path().native());
}

void RealFiles::discard_unfinished() {
  std::vector<Digest> keys;
  std::erase_if(cached_, [&](const auto& entry) {
    const CacheJob& job = entry.second;
    const bool is_finished = job.shard->find_finished() != nullptr;
    job.shard->close_finished();
    if (!is_finished) keys.push_back(job.shard->key());
    return !is_finished;
  });
  for (const Digest& key : keys) cache_->discard(key);
}

// False if this run needs a copy of its own.
bool RealFiles::share_from_cache(const std::string& path, const CacheJob& job) {
  const Path place = folder_ / path;
  if (const auto lent = lent_.find(job.file->digest); lent != lent_.end()) {
    lent->second->add_name(place);
    return true;
  }
  const auto shard = job.shard->check_finished(options_.threads);
  if (!shard) return false;
  if (options_.binds && shard->may_be_shared()) {
    std::filesystem::create_symlink(shard->file().path(), place);
    shared_.push_back({path, {.shard = shard}, shard->file().path()});
    return true;
  }
  if (clone_file(shard->file(), place, job.file->mode)) {
    backdate(place);
    if (shard->look() == FinishedShard::Trust::Vouched) return true;
    ::unlink(place.c_str());
    return false;
  }
  auto lent = options_.binds ? nullptr : LentShard::lend(*cache_, job, shard, place);
  if (!lent) return false;
  lent_.emplace(job.file->digest, std::move(lent));
  shared_.push_back({path, {.shard = shard}});
  return true;
}

void RealFiles::write_files(const FilesByPath& files) const {
  uint64_t total = 0;
  for (const auto& [path, file] : files) total += file->size;
  Engine engine(cache_, options_.threads, Purpose::Read);
  Progress progress("writing", total);
  for (const auto& [path, file] : files) {
    const File out(folder_ / path, O_WRONLY | O_CREAT | O_EXCL, file->mode);
    write_whole(engine, {&file, 1}, {&out, 1}, [&](uint64_t bytes) {
      options_.poll();
      progress.advance(bytes);
    });
    backdate(folder_ / path);
  }
}

std::map<std::string, const File*> RealFiles::links() const {
  std::map<std::string, const File*> links;
  for (const Shared& file : shared_)
    if (file.link) links.emplace(file.path, file.backing.file());
  return links;
}

void RealFiles::start() {
  // Making the other files may have taken long.
  for (const Shared& file : shared_)
    if (const auto change = file.backing.find_change()) fail("{}: {}", file.path, *change);
  if (!shared_.empty())
    watcher_ = keep_calling("graftfs-direct", std::chrono::milliseconds(200), [this] { look(); });
}

bool RealFiles::finish() {
  watcher_ = {};
  look();
  return std::ranges::any_of(shared_, &Shared::has_changed);
}

// Nothing tells whether the command is still reading a file, so any change counts.
void RealFiles::look() {
  for (const auto& [digest, lent] : lent_) lent->serve_writer(cache_, options_.threads);
  for (Shared& file : shared_) {
    if (!file.has_changed) {
      const std::optional<std::string> change = file.backing.find_change();
      if (change) logger().error("{}", changed_under_reader(file.path, *change));
      file.has_changed = change.has_value();
    } else if (file.settling.is_over(file.backing, options_.settle) &&
               !std::exchange(has_told_, true)) {
      options_.on_wrong_reader();
    }
    // A process outside the command's namespace has only the link, and must not get the new file.
    if (options_.binds && Backing{file.backing.source, nullptr, file.link}.is_replaced()) {
      const Path place = folder_ / file.path;
      ::chmod(place.parent_path().c_str(), 0700);
      ::unlink(place.c_str());
      file.link.reset();
    }
  }
}

}  // namespace graftfs
