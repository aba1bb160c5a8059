#include "fs/engine/real_files.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include "base/progress.h"

namespace graftfs {
namespace {

// A program that saves a config or tokenizer into the folder would write through a link.
std::optional<Path> source_to_link(const ViewFile& file) {
  const SourceFile* source = file.whole_source();
  const bool may_be_saved =
      file.tensors.empty() && file.size <= kMaxJsonBytes && file.path.find('/') == file.path.npos;
  if (source == nullptr || may_be_saved || source->local() == nullptr ||
      !is_still_linked(*source->local()))
    return std::nullopt;
  source->check_unchanged();
  return std::filesystem::canonical(source->local()->path());
}

// Writing a small file takes less time than finding it in the cache.
bool is_worth_caching(const ViewFile& file) { return !file.tensors.empty() || file.size > kMiB; }

void make_read_only(const Path& folder) {
  namespace stdfs = std::filesystem;
  constexpr auto kReadOnly = stdfs::perms::owner_read | stdfs::perms::owner_exec;
  for (const stdfs::directory_entry& entry : stdfs::recursive_directory_iterator(folder))
    if (!entry.is_symlink() && entry.is_directory()) stdfs::permissions(entry, kReadOnly);
  stdfs::permissions(folder, kReadOnly);
}

}  // namespace

FilesByPath files_by_path(const Plan& plan) {
  FilesByPath files;
  for (const View& view : plan.views)
    for (const ViewFilePtr& file : view.files) files.emplace(view.path_of(*file), file);
  return files;
}

RealFiles::RealFiles(FilesByPath files, const Path& folder, std::shared_ptr<Cache> cache,
                     unsigned threads, const std::function<void()>& poll)
    : files_(std::move(files)), cache_(std::move(cache)) {
  for (const auto& [path, file] : files_) {
    if (const std::optional<Path> source = source_to_link(*file))
      sources_.emplace(path, *source);
    else if (!cache_->is_off() && is_worth_caching(*file))
      cached_.try_emplace(file->digest, *cache_, path, file, CacheJob::Holds::EveryByte);
  }
  try {
    fill_cache(threads, poll);
  } catch (...) {
    discard_unfinished();
    throw;
  }
  discard_unfinished();
  fill_folder(folder, threads, poll);
  make_read_only(folder);
}

void RealFiles::fill_cache(unsigned threads, const std::function<void()>& poll) {
  std::vector<CacheJob*> jobs;
  for (auto& [digest, job] : cached_) jobs.push_back(&job);
  warn_of_passing_identity(jobs);
  Engine engine(cache_, threads, Purpose::Warm);
  finish_jobs(engine, jobs, Refusals::Record, poll);
  for (const CacheJob* job : jobs)
    if (!job->refusal.empty())
      return spdlog::warn("{}; until then, each run writes it anew, in $TMPDIR", job->refusal);
}

void RealFiles::discard_unfinished() {
  std::vector<Digest> keys;
  std::erase_if(cached_, [&](const auto& entry) {
    const CacheJob& job = entry.second;
    if (job.is_done()) return false;
    keys.push_back(job.shard->key());
    return true;
  });
  for (const Digest& key : keys) cache_->discard(key);
}

void RealFiles::fill_folder(const Path& folder, unsigned threads,
                            const std::function<void()>& poll) const {
  FilesByPath unwritten;
  uint64_t total = 0;
  for (const auto& [path, file] : files_) {
    std::filesystem::create_directories((folder / path).parent_path());
    if (const auto source = sources_.find(path); source != sources_.end()) {
      std::filesystem::create_symlink(source->second, folder / path);
    } else if (const auto job = cached_.find(file->digest); job != cached_.end()) {
      std::filesystem::create_symlink(job->second.shard->entry()->folder() / kFinishedShardFile,
                                      folder / path);
    } else {
      unwritten.emplace(path, file);
      total += file->size;
    }
  }
  Engine engine(cache_, threads, Purpose::Read);
  Progress progress("writing", total);
  for (const auto& [path, file] : unwritten) {
    const File out(folder / path, O_WRONLY | O_CREAT | O_EXCL, file->mode);
    write_whole(engine, file, out, [&](uint64_t bytes) {
      poll();
      progress.advance(bytes);
    });
  }
}

}  // namespace graftfs
