#pragma once

#include "fs/fuse/libfuse.h"
#include "fs/read/file_reader.h"

namespace graftfs {

// The answer to one READ, given exactly once whichever thread comes first.
class ReadReply final : public Reply {
 public:
  ReadReply(fuse_req_t request, bool is_direct)
      : request_(request), reader_(fuse_req_ctx(request)->pid), is_direct_(is_direct) {}
  ~ReadReply() override { fail(); }

  void send(std::span<const ConstBytes> parts) override;
  void send_piped(const File& pipe, uint64_t length) override;
  void fail() override;

  bool is_waiting();
  void release_if_interrupted();

 private:
  std::mutex mutex_;
  fuse_req_t request_;
  pid_t reader_;
  bool is_direct_;
};

// The reads that wait for a worker. Thread-safe.
class WaitingReads {
 public:
  void add(const std::shared_ptr<ReadReply>& reply);
  // A reader cannot even be killed until its request is answered.
  void release_interrupted();
  // No reply reaches libfuse after this.
  void fail_all();

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<ReadReply>> replies_;
};

}  // namespace graftfs
