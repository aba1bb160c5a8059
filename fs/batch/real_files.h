#pragma once

#include "fs/batch/warm.h"
#include "fs/engine/backing.h"
#include "overlay/plan/plan.h"

namespace graftfs {

class LentShard;

struct RealFilesOptions {
  unsigned threads = 1;
  // Whether the command gets a read-only bind in place of each link. If not, a link must not lead
  // to anything that the command could write.
  bool binds = false;
  bool symlinks = false;  // Links to the sources even if they can be written.
  std::chrono::milliseconds settle{};
  // Called often while the files are made, from any thread. If that or anything else throws, the
  // cache keeps only what was finished.
  std::function<void()> poll;
  // Called from another thread, once a file has changed under the command and is no longer written.
  std::function<void()> on_wrong_reader;
};

// What a mount would show, in an ordinary folder. Nothing evicts what it uses of the cache while it
// lives. The caller removes the folder.
class RealFiles {
 public:
  RealFiles(FilesByPath files, Path folder, std::shared_ptr<Cache> cache, RealFilesOptions options);
  ~RealFiles();

  // The file that each link of the folder is meant to lead to, by the link's path in it.
  std::map<std::string, const File*> links() const;
  // Watches for changes from now on.
  void start();
  // Stops watching, and tells whether a file has changed under the command.
  bool finish();

 private:
  // A file that the command reads where it lies.
  struct Shared {
    std::string path;
    Backing backing;
    std::optional<Path> link = {};  // Where the folder's link leads, if it has one.
    bool has_changed = false;
    Settling settling = {};
  };

  std::optional<Path> source_to_link(const ViewFile& file) const;
  void fill_cache();
  void discard_unfinished();
  bool share_from_cache(const std::string& path, const CacheJob& job);
  void write_files(const FilesByPath& files) const;
  void look();

  const FilesByPath files_;  // They keep their downloads in the cache.
  const Path folder_;
  const std::shared_ptr<Cache> cache_;
  const RealFilesOptions options_;
  std::map<Digest, CacheJob> cached_;
  // While `watcher_` runs, no other thread uses these.
  std::map<Digest, std::unique_ptr<LentShard>> lent_;
  std::vector<Shared> shared_;
  bool has_told_ = false;
  std::jthread watcher_;
};

}  // namespace graftfs
