#include "base/progress.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>

#include "base/text.h"

namespace graftfs {
namespace {

constexpr size_t kProgressColumns = 80;

std::atomic<Progress::Draw> draw_progress = nullptr;

std::string clock_text(uint64_t seconds) {
  if (seconds < 3600) return fmt::format("{}:{:02}", seconds / 60, seconds % 60);
  return fmt::format("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

// The last column stays free, since a line that wraps cannot be drawn over.
size_t progress_width() {
  winsize size{};
  ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
  return std::min<size_t>(size.ws_col != 0 ? size.ws_col : kProgressColumns, kProgressColumns) - 1;
}

}  // namespace

void Progress::draw_with(Draw draw) { draw_progress = draw; }

// Leaves the cursor at the start, so that a log line takes the bar's place.
void Progress::draw_on_stderr(std::string line) {
  if (::isatty(STDERR_FILENO) == 0 && first_variable({"GRAFTFS_PROGRESS"}) != "1") return;
  line.resize(progress_width(), ' ');
  std::fputs((line + '\r').c_str(), stderr);
}

Progress::Progress(std::string label, uint64_t total_bytes)
    : label_(std::move(label)), total_(total_bytes) {}

Progress::~Progress() {
  if (drawn_) draw_progress.load()({});
}

void Progress::advance(uint64_t bytes) {
  const Draw draw = draw_progress;
  if (draw == nullptr) return;
  const std::lock_guard lock(mutex_);
  done_ = std::min(total_, done_ + bytes);
  const auto now = Clock::now();
  if (done_ == 0 || (drawn_ && now - last_drawn_ < std::chrono::milliseconds(100))) return;
  last_drawn_ = now;
  drawn_ = true;

  const double seconds = std::max(std::chrono::duration<double>(now - started_).count(), 1e-3);
  const double rate = static_cast<double>(done_) / seconds;
  const auto left = static_cast<uint64_t>(std::ceil(static_cast<double>(total_ - done_) / rate));
  const std::string figures =
      fmt::format("{:>3}% of {} {:>8}/s {:>7} left", done_ * 100 / total_, human_size(total_),
                  human_size(static_cast<uint64_t>(rate)), clock_text(left));
  const size_t width = progress_width(), taken = label_.size() + figures.size() + 4;
  if (taken >= width) return draw(figures);
  const size_t room = width - taken;
  draw(fmt::format("{} [{:<{}}] {}", label_, std::string(done_ * room / total_, '='), room,
                   figures));
}

}  // namespace graftfs
