#include "cli/process.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <malloc.h>
#include <poll.h>
#include <spdlog/sinks/base_sink.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <syslog.h>
#include <unistd.h>

#include <atomic>

#include "base/budget.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/text.h"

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

std::atomic<bool> to_journal = false;

int syslog_priority(spdlog::level::level_enum level) {
  if (level >= spdlog::level::err) return LOG_ERR;
  if (level == spdlog::level::warn) return LOG_WARNING;
  return level == spdlog::level::info ? LOG_INFO : LOG_DEBUG;
}

// systemd names the stream that it connects to the journal, which reads levels written as <N>.
bool is_stderr_the_journal() {
  const char* stream = std::getenv("JOURNAL_STREAM");
  struct stat status {};
  return stream != nullptr && ::fstat(STDERR_FILENO, &status) == 0 &&
         stream == fmt::format("{}:{}", status.st_dev, status.st_ino);
}

// Messages quote names from checkpoints, so each is made printable.
class Sink final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  explicit Sink(const std::optional<Path>& file) {
    if (file) file_ = File(*file, O_WRONLY | O_CREAT | O_APPEND);
  }

 private:
  void sink_it_(const spdlog::details::log_msg& entry) override {
    const std::string message = printable({entry.payload.data(), entry.payload.size()});
    const auto level = spdlog::level::to_string_view(entry.level);
    if (file_) {
      ::dprintf(
          file_.fd(), "%s\n",
          fmt::format("{:%FT%TZ} {}: {}", fmt::gmtime(std::time(nullptr)), level, message).c_str());
    }
    if (to_journal) {
      if (!file_) ::syslog(syslog_priority(entry.level), "%s", message.c_str());
    } else if (stderr_is_journal_) {
      ::dprintf(STDERR_FILENO, "<%d>%s\n", syslog_priority(entry.level), message.c_str());
    } else {
      ::dprintf(STDERR_FILENO, "%s\n", fmt::format("graftfs: {}: {}", level, message).c_str());
    }
  }

  void flush_() override {}

  File file_;
  bool stderr_is_journal_ = is_stderr_the_journal();
};

}  // namespace

void prepare_process() {
  Progress::draw_with(Progress::draw_on_stderr);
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

void start_log(const Arguments& arguments) {
  logger().sinks() = {std::make_shared<Sink>(arguments.log_file)};
  logger().set_level(spdlog::level::from_str(arguments.log_level));
}

void log_to_journal() {
  ::openlog("graftfs", LOG_PID, LOG_DAEMON);
  to_journal = true;
}

}  // namespace graftfs
