#include "cli/process.h"

#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>

#include "base/budget.h"

namespace graftfs {
namespace {

rlimit original_open_files{};
std::atomic<int> signal_input = -1, last_signal = 0;

// Never closed, since a signal may come at any time.
const Pipe& signal_pipe() {
  static const Pipe& pipe = *new Pipe;
  return pipe;
}

void queue_signal(int signal, siginfo_t* info, void* /*context*/) {
  const int saved = errno;
  last_signal = signal;
  std::ignore = ::write(signal_input, info, sizeof *info);
  errno = saved;
}

}  // namespace

void prepare_process() {
  ::getrlimit(RLIMIT_NOFILE, &original_open_files);
  const rlimit raised{original_open_files.rlim_max, original_open_files.rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &raised);
  // Under `ulimit -f` a write to the cache must fail, not kill. Unlike SIG_IGN, exec resets this.
  std::signal(SIGXFSZ, [](int) {});
  // Chunk buffers are reused, not mapped and zeroed anew each time.
  ::mallopt(M_MMAP_THRESHOLD, 16 * kMiB);
  ::mallopt(M_TRIM_THRESHOLD, 32 * kMiB);
  ::mallopt(M_ARENA_MAX, static_cast<int>(Budget::own().arenas));
}

void restore_open_file_limit() { ::setrlimit(RLIMIT_NOFILE, &original_open_files); }

void catch_signals(std::initializer_list<int> signals) {
  signal_input = signal_pipe().input.fd();
  ::fcntl(signal_input, F_SETFL, O_NONBLOCK);
  struct sigaction action {};
  action.sa_sigaction = queue_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : signals) ::sigaction(signal, &action, nullptr);
}

siginfo_t next_signal() {
  // ThreadSanitizer would put the handler off until a restarted read had returned.
  pollfd ready{signal_pipe().output.fd(), POLLIN};
  while (::poll(&ready, 1, -1) < 0 && errno == EINTR) continue;
  siginfo_t info{};
  if (::read(signal_pipe().output.fd(), &info, sizeof info) < 0) fail_errno("pipe", "read");
  return info;
}

int caught_signal() { return last_signal; }

DefaultSignals::DefaultSignals(std::initializer_list<int> signals) {
  for (const int signal : signals) {
    struct sigaction action {};
    if (::sigaction(signal, nullptr, &action) == 0 && action.sa_sigaction == queue_signal)
      std::signal(caught_.emplace_back(signal), SIG_DFL);
  }
}

DefaultSignals::~DefaultSignals() {
  for (const int signal : caught_) catch_signals({signal});
}

int exit_status_of(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

}  // namespace graftfs
