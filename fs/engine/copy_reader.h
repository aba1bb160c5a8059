#pragma once

#include "fs/engine/file_reader.h"

namespace graftfs {

// Reads a file that only moves bytes of its sources.
class CopyReader final : public FileReader {
 public:
  using FileReader::FileReader;

 private:
  void read_range(const Read& read) override;
  uint64_t prefetch(uint64_t offset, uint64_t length) override;
  void on_open() override;
  void on_unfinished(bool wants_backing, const Workers::Task& then) override;

  std::vector<SourceSpan> spans_of(uint64_t offset, uint64_t length) const;
  void read_from_disk(const Read& read);
  void read_now(uint64_t offset, uint64_t length, Reply& reply);
  bool try_to_splice(uint64_t offset, uint64_t length, Reply& reply);

  std::once_flag clone_tried_;
  std::mutex mutex_;
  std::vector<bool> advised_;  // Each block, since the file was last opened.
};

}  // namespace graftfs
