#pragma once

#include <chrono>

#include "fs/engine/file_reader.h"
#include "fs/tree/loaders.h"
#include "overlay/plan/plan.h"

namespace graftfs {

struct ServedFile {
  std::shared_ptr<FileReader> reader;
  std::optional<Path> link;  // Set if it is shown as a symlink.
};

// What the generations of a view have in common.
struct ViewPlace {
  std::string folder, name;

  auto operator<=>(const ViewPlace&) const = default;
};

// One generation of a view. The kernel knows its files by numbers that are the generation followed
// by 32 bits of index: first its files, then plan.txt and tensors.tsv, then a .npy for each tensor.
// Thread-safe.
class ServedView {
 public:
  static constexpr uint64_t kBlockBytes = 4096;

  // Where a file leads, if it is to be shown as a symlink.
  using LinkOf = std::function<std::optional<Path>(const ViewFile&)>;

  ServedView(View view, uint64_t generation, time_t created, Engine& engine, Ledger& ledger,
             const LinkOf& link_of);

  static uint64_t generation_of(uint64_t number) { return number >> 32; }

  const View& view() const { return view_; }
  ViewPlace place() const { return {view_.folder, view_.name}; }
  uint64_t generation() const { return generation_; }
  uint64_t blocks() const { return blocks_; }
  time_t created() const { return created_; }
  const ReadStats& stats() const { return *stats_; }
  ReadStats& stats() { return *stats_; }
  const Loaders& loaders() const { return loaders_; }
  Loaders& loaders() { return loaders_; }
  const std::vector<std::shared_ptr<ServedFile>>& files() const { return files_; }

  uint64_t file_number(size_t index) const { return generation_ << 32 | index; }
  uint64_t plan_number() const { return file_number(files_.size()); }
  uint64_t table_number() const { return plan_number() + 1; }
  uint64_t tensor_number(size_t index) const { return table_number() + 1 + index; }
  // The names in `.graftfs/tensors`, sorted.
  const std::vector<std::pair<std::string, const NamedTensor*>>& tensor_files();
  // Call it if the view has lost a file, since the other tensors would get new numbers.
  void hide_tensors() {
    std::call_once(tensors_listed_, [] {});
  }
  bool has_file(uint64_t number) {
    return number <= table_number() || number < tensor_number(tensor_files().size());
  }
  std::shared_ptr<ServedFile> file(uint64_t number);
  // What stat shows as its inode number. It comes from the path and the digest, so that no program
  // takes other bytes for the same file, whichever mount shows them.
  uint64_t serial_of(uint64_t number);

  // These four wait for the sources' disks.
  // Whether it shows the same files as `other`, and can still read them.
  bool can_stand_for(const ServedView& other) const;
  // Whether a source has changed under it. True is final.
  bool find_staleness();
  // Changes with every write to a source. Null while a stale one is open for writing, or a file is
  // being saved beside it.
  std::optional<Digest> write_stamp();
  // Whether a folder has both shards that have changed and shards that have not.
  bool is_partly_stale();

  // False once another generation has taken its place.
  bool is_shown() const { return is_shown_; }
  void retire() { is_shown_ = false; }

  bool is_stale() const { return was_stale_before(Moment::max()); }
  bool was_stale_before(Moment time) const { return found_stale_.load() < time; }

 private:
  std::shared_ptr<ServedFile> serve(ViewFilePtr file, bool may_cache);
  ViewFilePtr text_file(std::string path, std::string text) const;
  const std::set<const SourceFile*>& sources();
  std::set<const SourceFile*> stale_sources();

  View view_;
  uint64_t generation_;
  time_t created_;
  Engine& engine_;
  std::shared_ptr<ReadStats> stats_ = std::make_shared<ReadStats>();
  std::vector<std::shared_ptr<ServedFile>> files_;
  uint64_t blocks_ = 0;
  Digest digest_;  // Covers all its files and their paths.
  Loaders loaders_;
  std::atomic<Moment> found_stale_ = Moment::max();
  std::atomic<bool> is_shown_ = true;

  // Made at first use, since they are large for a large model and seldom read.
  std::once_flag plan_made_, table_made_, tensors_listed_, sources_listed_;
  std::shared_ptr<ServedFile> plan_, table_;
  std::vector<std::pair<std::string, const NamedTensor*>> tensor_files_;
  std::set<const SourceFile*> sources_;
};

using ServedViewPtr = std::shared_ptr<ServedView>;

}  // namespace graftfs
