#pragma once

#include <utility>

#include "fs/engine/file_reader.h"
#include "fs/fuse/libfuse.h"

namespace graftfs {

// The answer to a request that another thread works on, given exactly once whichever thread comes
// first.
class PendingReply final : public Reply {
 public:
  PendingReply(fuse_req_t request, bool is_direct, bool is_resent)
      : request_(request),
        caller_(fuse_req_ctx(request)->pid),
        is_direct_(is_direct),
        is_resent_(is_resent) {}
  ~PendingReply() override { fail(); }

  // `reply` is a fuse_reply function. False unless the kernel has taken this answer.
  template <typename Function, typename... Arguments>
  bool answer(Function reply, Arguments... arguments) {
    const std::lock_guard lock(mutex_);
    return request_ != nullptr && reply(std::exchange(request_, nullptr), arguments...) == 0;
  }

  void send(std::span<const ConstBytes> parts) override;
  void send_piped(const File& pipe, uint64_t length) override;
  void fail() override { answer(fuse_reply_err, EIO); }

  bool is_waiting();
  bool is_resent() const { return is_resent_; }
  void release_if_interrupted();

 private:
  std::mutex mutex_;
  fuse_req_t request_;
  pid_t caller_;
  bool is_direct_, is_resent_;
};

// The requests that wait for a worker. Thread-safe.
class PendingReplies {
 public:
  std::shared_ptr<PendingReply> add(fuse_req_t request, bool is_direct, bool is_resent);

  // None of the following may run beside another.
  // A caller cannot even be killed until its request is answered.
  void release_interrupted();
  bool has_any() { return !waiting().empty(); }
  // Whether a request that a predecessor left unanswered is still waiting.
  bool has_resent();
  // No reply reaches libfuse after this.
  void fail_all();

 private:
  std::vector<std::shared_ptr<PendingReply>> waiting();

  std::mutex mutex_;
  // A reply that its worker drops unanswered fails once only this list holds it.
  std::vector<std::shared_ptr<PendingReply>> replies_;
};

}  // namespace graftfs
