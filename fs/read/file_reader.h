#pragma once

#include "fs/read/engine.h"
#include "fs/read/read_stats.h"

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

// A file on disk with the same bytes as a view's file, for the kernel to read directly.
struct Backing {
  const File* file = nullptr;
  std::shared_ptr<const FinishedShard> shard;  // Null for a source.
};

// Reads one file of a view for any number of readers. Thread-safe.
class FileReader : public std::enable_shared_from_this<FileReader> {
 public:
  struct Setup {
    Engine& engine;
    ViewFilePtr file;
    std::shared_ptr<ReadStats> stats;
    std::string label;  // Its path in the mount.
    bool may_cache;
  };

  static std::shared_ptr<FileReader> create(Setup setup);
  explicit FileReader(Setup setup);
  virtual ~FileReader() = default;

  const ViewFile& file() const { return *setup_.file; }
  const std::string& label() const { return setup_.label; }
  CachedShard& cached() const { return *cached_; }
  // The file that loaders read next, for prefetch to go on into.
  void set_successor(const std::shared_ptr<FileReader>& next) { successor_ = next; }

  // Whether no read has to wait for the network.
  bool is_local();
  // Whether a read there is more than the kernel's readahead from the header.
  bool is_past_header(uint64_t offset) const {
    return offset >= file().data_start + 2 * setup_.engine.readahead;
  }

  // Throws if a source of the file has changed.
  void check_sources();
  // Called at each open, which may make something worth doing in the background.
  virtual void on_open() {}
  virtual Backing find_backing();
  // Never waits for compute or the network.
  void read(uint64_t offset, uint64_t length, const std::shared_ptr<Reply>& reply);

 protected:
  // The range lies within the file and is not empty.
  virtual void read_range(uint64_t offset, uint64_t length,
                          const std::shared_ptr<Reply>& reply) = 0;
  // Gets about `length` bytes from `offset` on ready, and returns what is left of `length` at
  // the end of the file.
  virtual uint64_t prefetch(uint64_t offset, uint64_t length) = 0;

  const std::vector<const SourceFile*>& sources();
  // A buffer of this thread's, valid until its next call.
  static Bytes scratch(uint64_t length);
  void succeed(Reply& reply, std::span<const ConstBytes> parts) const;
  void fail_read(Reply& reply, const std::string& message) const;

  Setup setup_;
  std::shared_ptr<CachedShard> cached_;

 private:
  void run_ahead(uint64_t end, uint64_t length);

  std::weak_ptr<FileReader> successor_;
  std::once_flag sources_found_;
  std::vector<const SourceFile*> sources_;
  std::atomic<uint64_t> loaded_ = 0;
};

}  // namespace graftfs
