#include "cli/log.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>
#include <syslog.h>

#include <atomic>

#include "base/text.h"

namespace graftfs {
namespace {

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

void start_log(const Arguments& arguments) {
  spdlog::set_default_logger(
      std::make_shared<spdlog::logger>("", std::make_shared<Sink>(arguments.log_file)));
  spdlog::set_level(spdlog::level::from_str(arguments.log_level));
}

void log_to_journal() {
  ::openlog("graftfs", LOG_PID, LOG_DAEMON);
  to_journal = true;
}

}  // namespace graftfs
