#pragma once

#include <shared_mutex>

#include "api/graftfs.h"
#include "cli/arguments.h"
#include "fs/batch/tensor_reader.h"
#include "fs/target/open_target.h"

namespace graftfs {

// Hold it for the length of a call. A fork waits until nobody does and then ends every view's
// threads, so the child inherits no lock that is held and no work that is half done.
std::shared_lock<std::shared_mutex> keep_from_forking();

// A view as the C interface has it. Thread-safe. Every method that is not const needs
// keep_from_forking().
class LibraryView {
 public:
  explicit LibraryView(Arguments arguments);
  LibraryView(const LibraryView&) = delete;
  LibraryView& operator=(const LibraryView&) = delete;
  ~LibraryView();

  const std::vector<graftfs_tensor>& tensors() const { return tensors_; }
  const std::string& digest() const { return digest_; }
  uint64_t computed_bytes() const;

  void read(std::span<graftfs_part> parts);
  void check() { opened().reader.check_sources(); }
  void write_thin(const Path& folder);

  void before_fork();
  void after_fork_in_child();

 private:
  struct Opened {
    Opened(const Arguments& arguments, bool warns);
    ~Opened() { target.end_engine(); }

    OpenTarget target;
    TensorReader reader;
  };

  // In a forked child, the first call plans again.
  Opened& opened();
  Engine& engine();

  const Arguments arguments_;
  std::vector<graftfs_tensor> tensors_;  // They point into the first plan.
  std::string digest_;

  mutable std::mutex mutex_;  // Held to set `opened_` or to start its engine.
  std::unique_ptr<Opened> opened_;
};

}  // namespace graftfs
