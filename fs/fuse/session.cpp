#include "fs/fuse/session.h"

#include <linux/fuse.h>
#include <poll.h>
#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "base/threads.h"

namespace graftfs {
namespace {

// From <linux/fuse.h> of Linux 6.9.
constexpr int32_t kNotifyResend = 7;
constexpr uint32_t kHasResendInFlags2 = 1U << (39 - 32);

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
bool refuse_statx(int channel, const fuse_in_header& header) {
  constexpr uint32_t kStatx = 52;
  if (header.opcode != kStatx) return false;
  const fuse_out_header refusal{sizeof refusal, -ENOSYS, header.unique};
  std::ignore = ::write(channel, &refusal, sizeof refusal);
  return true;
}

}  // namespace

// A thread that has been killed may still take a request, and the kernel fails that for good if the
// buffer's page is not there. So the pages in use are touched, and shared, which keeps them from
// being reclaimed at once when the process is killed for want of memory.
class Session::RequestBuffer {
 public:
  RequestBuffer()
      : start_(::mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)) {
    if (start_ == MAP_FAILED) fail_to_start("a thread", errno);
    std::ranges::fill(bytes().first(kLongestRequest), std::byte{1});
  }
  RequestBuffer(const RequestBuffer&) = delete;
  RequestBuffer& operator=(const RequestBuffer&) = delete;
  ~RequestBuffer() { ::munmap(start_, kSize); }

  Bytes bytes() const { return {static_cast<std::byte*>(start_), kSize}; }

 private:
  // The kernel insists on room for the largest write, though the mount takes none.
  static constexpr uint64_t kLongestRequest = 8 * kKiB,
                            kSize = Operations::kRequestBytes + kLongestRequest;

  void* start_;
};

Session::Session(const File& channel, const MountOptions& options, Operations& operations,
                 Ledger& ledger, std::function<void()> on_unmount)
    : operations_(operations),
      on_unmount_(std::move(on_unmount)),
      session_(new_session(options, operations), fuse_session_destroy) {
  const int own = ::fcntl(channel.fd(), F_DUPFD_CLOEXEC, 0);
  if (own < 0) fail_errno("/dev/fuse", "take over");
  if (fuse_session_mount(session_.get(), fmt::format("/dev/fd/{}", own).c_str()) != 0)
    fail("libfuse could not take /dev/fuse");
  greet(ledger);
  operations_.passthrough.probe(own);
}

// libfuse answers nothing until it has seen INIT. The kernel ignores a second reply to that.
void Session::greet(Ledger& ledger) {
  const RequestBuffer buffer;
  std::optional<Bytes> init;
  if (const Json recorded = ledger.get("init"); recorded.is_null()) {
    do init = receive(buffer.bytes());
    while (init && init->empty());
    if (!init) fail("the kernel ended the mount at once");
    ledger.put("init", std::string(text_of(*init)));
  } else {
    const ConstBytes bytes = bytes_of(recorded.get_ref<const std::string&>());
    std::ranges::copy(bytes, init.emplace(buffer.bytes().first(bytes.size())).begin());
  }
  fuse_init_in offer{};
  const ConstBytes body = init->subspan(sizeof(fuse_in_header));
  std::memcpy(&offer, body.data(), std::min(body.size(), sizeof offer));
  can_resend_ = (offer.flags2 & kHasResendInFlags2) != 0;
  process(*init);
}

// The notice fails only if the mount has ended, which the receivers then find.
void Session::begin() {
  const fuse_out_header notice{sizeof notice, kNotifyResend, 0};
  if (can_resend_) std::ignore = ::write(channel(), &notice, sizeof notice);
  has_begun_.count_down();
}

void Session::start_receivers() {
  receivers_.reserve(operations_.receivers());
  while (receivers_.size() < operations_.receivers()) {
    const auto task = std::make_shared<std::packaged_task<void(std::stop_token)>>(
        [this, buffer = std::make_unique<RequestBuffer>()](const std::stop_token& stop) {
          serve(*buffer, stop);
        });
    receivers_.push_back(
        {task->get_future(),
         start_thread("graftfs-fuse", [task](const std::stop_token& stop) { (*task)(stop); })});
  }
}

void Session::end() {
  if (!placeholder_) return;
  stop_receivers();
  operations_.pending.fail_all();
  // Readers get errors once the keeper has closed its copy too, but the number is libfuse's to
  // close.
  ::dup3(std::exchange(placeholder_, {}).fd(), channel(), O_CLOEXEC);
}

std::optional<Bytes> Session::receive(Bytes buffer) const {
  const ssize_t size = ::read(channel(), buffer.data(), buffer.size());
  if (size > 0) return buffer.first(size);
  if (size < 0 && (errno == EINTR || errno == EAGAIN || errno == ENOENT)) return Bytes();
  return std::nullopt;
}

void Session::process(Bytes request) {
  const auto& header = *reinterpret_cast<const fuse_in_header*>(request.data());
  if (refuse_statx(channel(), header)) return;
  Operations::begin_request(header.unique);
  const fuse_buf buffer{.size = request.size(), .mem = request.data()};
  fuse_session_process_buf(session_.get(), &buffer);
}

void Session::serve(const RequestBuffer& buffer, const std::stop_token& stop) {
  sigset_t wake;
  ::sigemptyset(&wake);
  ::sigaddset(&wake, SIGRTMIN);
  ::pthread_sigmask(SIG_UNBLOCK, &wake, nullptr);
  has_begun_.wait();
  while (!stop.stop_requested()) {
    const std::optional<Bytes> request = receive(buffer.bytes());
    if (!request) return on_unmount_();
    if (request->empty()) continue;
    has_taken_request_.store(true, std::memory_order_relaxed);
    process(*request);
  }
}

bool Session::is_answering() {
  pollfd waiting{channel(), POLLIN};
  return has_taken_request_.exchange(false) || ::poll(&waiting, 1, 0) <= 0 ||
         (waiting.revents & POLLIN) == 0;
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
