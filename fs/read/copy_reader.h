#pragma once

#include "fs/read/file_reader.h"

namespace graftfs {

// Reads a file that only moves bytes of its sources.
class CopyReader final : public FileReader {
 public:
  using FileReader::FileReader;

  void on_open() override;
  Backing find_backing() override;

 private:
  void read_range(uint64_t offset, uint64_t length, const std::shared_ptr<Reply>& reply) override;
  uint64_t prefetch(uint64_t offset, uint64_t length) override;
  void read_now(uint64_t offset, uint64_t length, Reply& reply);
  bool try_to_splice(uint64_t offset, uint64_t length, Reply& reply);

  std::once_flag clone_tried_;
  std::mutex mutex_;
  std::vector<bool> advised_;  // Each block, since the file was last opened.
};

}  // namespace graftfs
