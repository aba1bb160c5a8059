#pragma once

#include "fs/engine/backing.h"
#include "fs/engine/extent_readers.h"

namespace graftfs {

// Where the answer to one read goes. Exactly one of its methods is called, from any thread,
// unless the engine stops first.
class Reply {
 public:
  virtual ~Reply() = default;
  // Every byte asked for, up to the end of the file.
  virtual void send(std::span<const ConstBytes> parts) = 0;
  // The same, from a pipe that holds them all.
  virtual void send_piped(const File& pipe, uint64_t length) = 0;
  virtual void fail() = 0;
};

// Reads one file of a view for any number of readers, giving each extent to the reader of its kind.
// Thread-safe. No method waits for a disk, the network or compute, unless it says so.
class FileReader : public std::enable_shared_from_this<FileReader> {
 public:
  struct Setup {
    Engine& engine;
    ViewFilePtr file;
    std::shared_ptr<ReadStats> stats;
    std::string label;  // Its path in the mount.
    bool may_cache;
  };

  // Waits for the cache's disk if `may_cache` is set.
  static std::shared_ptr<FileReader> create(Setup setup);
  explicit FileReader(Setup setup);

  const ViewFile& file() const { return *setup_.file; }
  const std::string& label() const { return setup_.label; }
  CachedShard& cached() const { return *cached_; }
  const std::vector<const SourceFile*>& sources() { return inputs().sources; }
  // The file that loaders read next, for prefetch to go on into.
  void set_successor(const std::shared_ptr<FileReader>& next) { successor_ = next; }

  // The cache's finished file, if that has every byte and a reader may have it directly.
  std::shared_ptr<const FinishedShard> whole_in_cache() const;
  // Whether no read has to wait for the network.
  bool is_local();
  // Whether a read at `offset` lies beyond what the kernel reads ahead from the header.
  bool is_past_header(uint64_t offset) const {
    return offset >= file().data_start + 2 * setup_.engine.readahead;
  }

  // Throws if a source of the file has changed. It waits for their disks.
  void check_sources();
  // Throws if a download has failed its hash.
  void check_downloads();
  // A loader may read all of the file again, so prefetch starts anew.
  void restart();
  // Checks the sources and looks for the file in the cache. `then` gets an error only from the
  // sources, and otherwise whatever backing was found in time. `in_use` is the shard that the
  // kernel reads for earlier opens, if any, and is checked for damage.
  using Opened = std::function<void(const std::string& error, const Backing& backing)>;
  void open(bool wants_backing, const std::shared_ptr<const FinishedShard>& in_use,
            const Opened& then);
  void read(uint64_t offset, uint64_t length, const std::shared_ptr<Reply>& reply);

  // These two fill a computed file before anyone reads it. The claim waits for the cache's disk.
  CachedShard::Claim claim_ahead();
  void compute_ahead(size_t chunk, const IoQueue::Then& then) {
    computed_->compute_ahead(chunk, then);
  }

 private:
  // A read that lies within the file and is not empty.
  struct Read {
    ByteRange range;
    std::shared_ptr<Reply> reply;
    Moment arrival;
  };

  struct Gathering;

  struct Inputs {
    std::vector<const SourceFile*> sources, downloads;
  };

  const Inputs& inputs();
  void find_backing(bool wants_backing, const std::shared_ptr<const FinishedShard>& in_use,
                    const Opened& then);
  // The cache has no finished file. Calls `then`, perhaps after making one.
  void try_to_finish(bool wants_backing, const Workers::Task& then);

  void read_copy(const Read& read);
  void gather(const Read& read);
  uint64_t prefetch_window() const;
  uint64_t prefetch(ByteRange range);

  void succeed(Reply& reply, std::span<const ConstBytes> parts);
  void fail_read(Reply& reply, const std::string& message) const;

  Setup setup_;
  const std::shared_ptr<CachedShard> cached_;
  CopyReader copies_;
  const std::shared_ptr<ComputedReader> computed_;  // Null if no extent is computed.
  std::weak_ptr<FileReader> successor_;
  std::once_flag inputs_found_, clone_tried_;
  Inputs inputs_;
  std::atomic<uint64_t> requested_ = 0, loaded_ = 0;  // The second leaves out the header.
};

}  // namespace graftfs
