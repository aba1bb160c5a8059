#include "overlay/support/progress.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "overlay/support/text.h"

namespace graftfs {

Progress::Progress(std::string label, uint64_t total_bytes)
    : label_(std::move(label)), total_(total_bytes), visible_(::isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (drawn_) std::fputs("\r\x1b[K", stderr);
}

void Progress::advance(uint64_t bytes) {
  if (!visible_) return;
  const std::lock_guard lock(mutex_);
  done_ = std::min(total_, done_ + bytes);
  const auto now = Clock::now();
  if (done_ == 0 || now - last_drawn_ < std::chrono::milliseconds(100)) return;
  last_drawn_ = now;
  drawn_ = true;

  constexpr uint64_t kWidth = 14;
  const double rate =
      static_cast<double>(done_) / std::chrono::duration<double>(now - started_).count();
  const auto left = static_cast<uint64_t>(static_cast<double>(total_ - done_) / rate + 0.99);
  const std::string line = fmt::format(
      "{:.12} [{:<{}}] {:>8} of {} {:>8}/s {}:{:02} left", printable(label_),
      std::string(done_ * kWidth / total_, '='), kWidth, human_size(done_), human_size(total_),
      human_size(static_cast<uint64_t>(rate)), left / 60, left % 60);
  std::fputs(("\r" + line + "\x1b[K").c_str(), stderr);
}

}  // namespace graftfs
