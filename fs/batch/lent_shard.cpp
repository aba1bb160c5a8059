#include "fs/batch/lent_shard.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include "overlay/source/local/file_system.h"

namespace graftfs {

// Whoever comes later finds the second name, and so does not share the file.
std::unique_ptr<LentShard> LentShard::lend(Cache& cache, const CacheJob& job,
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
  spdlog::debug("{}", error.what());
  return nullptr;
}

LentShard::LentShard(const CacheJob& job, std::shared_ptr<const FinishedShard> shard,
                     const Path& place)
    : job_(job), shard_(std::move(shard)), hold_(lease_.hold()) {
  add_name(place);
}

void LentShard::add_name(const Path& place) {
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

LentShard::~LentShard() {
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
    spdlog::warn("{}", error.what());
  }
}

void LentShard::serve_writer(const std::shared_ptr<Cache>& cache, unsigned threads) {
  if (!hold_ || lease_.writers() == ReadLease::Writers::None) return;
  CacheEntry& entry = *job_.shard->entry();
  try {
    Engine engine(cache, threads, Purpose::Read);
    if (entry.try_lock()) copy_into_cache(engine, entry, job_.file, [](uint64_t) {});
  } catch (const Error& error) {
    spdlog::warn("{} leaves the cache, since it is being written: {}", job_.path, error.what());
  }
  entry.unlock();
  if (is_still_linked(shard_->file())) ::unlink(shard_->file().path().c_str());
  hold_ = nullptr;
}

}  // namespace graftfs
