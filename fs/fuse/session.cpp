#include "fs/fuse/session.h"

#include <linux/fuse.h>

#include <csignal>

#include "base/threads.h"

namespace graftfs {
namespace {

struct RequestBuffer {
  ~RequestBuffer() { std::free(buffer.mem); }
  fuse_buf buffer{};
};

fuse_session* new_session(const MountOptions& options, Operations& operations) {
  fuse_args arguments = FUSE_ARGS_INIT(0, nullptr);
  fuse_opt_add_arg(&arguments, "graftfs");
  if (options.allow_root && !options.allow_other) fuse_opt_add_arg(&arguments, "-oallow_root");
  fuse_session* session =
      fuse_session_new(&arguments, &Operations::table(), sizeof(fuse_lowlevel_ops), &operations);
  fuse_opt_free_args(&arguments);
  if (session == nullptr) fail("libfuse could not start a session");
  return session;
}

// Without SA_RESTART, this signal ends a thread's wait for a request.
int wake_signal() {
  struct sigaction action {};
  action.sa_handler = [](int) {};
  ::sigaction(SIGRTMIN, &action, nullptr);
  return SIGRTMIN;
}

// libfuse 3.18, where it was built without statx as conda-forge's is, never answers that request,
// and its caller hangs beyond SIGKILL. After one refusal the kernel asks with GETATTR.
bool refuse_statx(int channel, const fuse_buf& request) {
  constexpr uint32_t kStatx = 52;
  const auto& header = *static_cast<const fuse_in_header*>(request.mem);
  if (header.opcode != kStatx) return false;
  const fuse_out_header refusal{sizeof refusal, -ENOSYS, header.unique};
  std::ignore = ::write(channel, &refusal, sizeof refusal);
  return true;
}

}  // namespace

Session::Session(const Path& folder, const MountOptions& options, Operations& operations,
                 std::function<void()> on_unmount)
    : operations_(operations),
      on_unmount_(std::move(on_unmount)),
      mount_(std::make_unique<KernelMount>(folder, options)),
      session_(new_session(options, operations), fuse_session_destroy) {
  const int channel = ::fcntl(mount_->channel().fd(), F_DUPFD_CLOEXEC, 0);
  RequestBuffer init;
  if (fuse_session_mount(session_.get(), fmt::format("/dev/fd/{}", channel).c_str()) != 0 ||
      !serve_one(init.buffer)) {
    fail("{}: the kernel ended the mount at once", folder.native());
  }
  operations_.passthrough.probe(mount_->channel().fd());
  try {
    receivers_.reserve(operations_.receivers());
    while (receivers_.size() < operations_.receivers()) {
      const auto task = std::make_shared<std::packaged_task<void(std::stop_token)>>(
          [this](const std::stop_token& stop) { serve(stop); });
      receivers_.push_back(
          {task->get_future(),
           start_thread("graftfs-fuse", [task](const std::stop_token& stop) { (*task)(stop); })});
    }
  } catch (...) {
    stop_receivers();
    operations_.pending.fail_all();
    throw;
  }
}

void Session::end() {
  if (!mount_) return;
  stop_receivers();
  operations_.pending.fail_all();
  // Readers get errors once the channel is closed, but its number is libfuse's to close.
  ::dup3(placeholder_.fd(), fuse_session_fd(session_.get()), O_CLOEXEC);
  mount_.reset();
}

bool Session::serve_one(fuse_buf& buffer) {
  const int size = fuse_session_receive_buf(session_.get(), &buffer);
  if (size > 0 && !refuse_statx(mount_->channel().fd(), buffer))
    fuse_session_process_buf(session_.get(), &buffer);
  return size > 0 || size == -EINTR || size == -EAGAIN;
}

void Session::serve(const std::stop_token& stop) {
  sigset_t wake;
  ::sigemptyset(&wake);
  ::sigaddset(&wake, SIGRTMIN);
  ::pthread_sigmask(SIG_UNBLOCK, &wake, nullptr);
  RequestBuffer request;
  while (!stop.stop_requested())
    if (!serve_one(request.buffer)) return on_unmount_();
}

void Session::stop_receivers() {
  const int signal = wake_signal();
  for (Receiver& receiver : receivers_) receiver.thread.request_stop();
  // A signal that comes just before the wait begins is lost, so it is repeated.
  for (Receiver& receiver : receivers_) {
    do {
      ::pthread_kill(receiver.thread.native_handle(), signal);
    } while (receiver.ended.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready);
  }
  receivers_.clear();
}

}  // namespace graftfs
