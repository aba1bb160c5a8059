#pragma once

#include <future>
#include <latch>
#include <thread>

#include "fs/fuse/operations.h"

namespace graftfs {

// A server's connection to the kernel, and the threads that take its requests. It must outlive
// every thread that has sent a reply, or libfuse never frees that thread's pipe.
class Session {
 public:
  // Answers the kernel's INIT, or repeats to libfuse the one that the ledger has. `on_unmount` is
  // called, from any thread, if someone else unmounts.
  Session(const File& channel, const MountOptions& options, Operations& operations, Ledger& ledger,
          std::function<void()> on_unmount);
  ~Session() { end(); }

  bool can_resend() const { return can_resend_; }
  // They take no request before begin(). If this throws, the process must exit.
  void start_receivers();
  // Also has the kernel queue again all that a predecessor took and did not answer.
  void begin();
  // False if requests are waiting, and none was taken since the last call. For one thread.
  bool is_answering();
  void stop_receivers();
  // Fails every request that was taken, and takes no more. It uses `operations` for the last time.
  void end();

 private:
  class RequestBuffer;

  struct Receiver {
    std::future<void> ended;
    std::jthread thread;
  };

  void greet(Ledger& ledger);
  // Empty if the wait was interrupted, and null once the mount is gone.
  std::optional<Bytes> receive(Bytes buffer) const;
  void process(Bytes request);
  void serve(const RequestBuffer& buffer, const std::stop_token& stop);
  int channel() const { return fuse_session_fd(session_.get()); }

  Operations& operations_;
  std::function<void()> on_unmount_;
  File placeholder_{"/", O_PATH};  // "/" always exists, and takes no reply.
  std::unique_ptr<fuse_session, void (*)(fuse_session*)> session_;
  bool can_resend_ = false;
  std::atomic<bool> has_taken_request_ = false;
  std::latch has_begun_{1};
  std::vector<Receiver> receivers_;
};

}  // namespace graftfs
