#pragma once

#include "fs/engine/cache_job.h"
#include "overlay/plan/plan.h"

namespace graftfs {

// Each file of a plan, by its path in a mount.
using FilesByPath = std::map<std::string, ViewFilePtr>;
FilesByPath files_by_path(const Plan& plan);

// What a mount would show, in an ordinary folder: links to sources and to finished files of the
// cache, which nothing evicts while this lives. The caller removes the folder.
class RealFiles {
 public:
  // `poll` is called often, from any thread. If that or anything else throws, the cache keeps
  // only what was finished.
  RealFiles(FilesByPath files, const Path& folder, std::shared_ptr<Cache> cache, unsigned threads,
            const std::function<void()>& poll);

 private:
  void fill_cache(unsigned threads, const std::function<void()>& poll);
  void discard_unfinished();
  void fill_folder(const Path& folder, unsigned threads, const std::function<void()>& poll) const;

  FilesByPath files_;  // They hold the downloads.
  std::shared_ptr<Cache> cache_;
  std::map<std::string_view, Path> sources_;  // What is linked to a source, by its path.
  std::map<Digest, CacheJob> cached_;
};

}  // namespace graftfs
