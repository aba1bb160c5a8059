#include "fs/tree/loaders.h"

#include <fmt/format.h>

#include <cerrno>
#include <csignal>

namespace graftfs {
namespace {

// The clock is the same for every process.
int64_t ticks_of(Moment time) { return std::chrono::nanoseconds(time.time_since_epoch()).count(); }
Moment moment_of(const Json& ticks) {
  return Moment(std::chrono::nanoseconds(ticks.get<int64_t>()));
}

}  // namespace

std::string Loaders::prefix_of(uint64_t generation) {
  return fmt::format("loaders/{}/", generation);
}

Loaders::Loaders(Ledger& ledger, uint64_t generation)
    : ledger_(ledger),
      prefix_(prefix_of(generation)),
      has_passed_through_(!ledger_.get(prefix_ + "passed through").is_null()) {
  for (const uint64_t number : ledger_.numbers(prefix_ + "used/")) {
    const auto process = static_cast<pid_t>(number);
    by_process_[process].last = moment_of(ledger_.get(key("used", process)));
    use_.last = std::max(use_.last, by_process_[process].last);
  }
  for (const uint64_t number : ledger_.numbers(prefix_ + "interrupted/")) {
    const auto process = static_cast<pid_t>(number);
    interrupted_[process] = moment_of(ledger_.get(key("interrupted", process)));
  }
}

std::string Loaders::key(std::string_view kind, pid_t process) const {
  return fmt::format("{}{}/{}", prefix_, kind, process);
}

void Loaders::note_use(pid_t process, int opened) {
  const Moment now = Moment::clock::now();
  const std::lock_guard lock(mutex_);
  ledger_.put(key("used", process), ticks_of(now));
  for (Use* use : {&use_, &by_process_[process]}) *use = {use->open_files + opened, now};
}

void Loaders::leave_out(std::chrono::nanoseconds outage) {
  const Moment now = Moment::clock::now();
  const std::lock_guard lock(mutex_);
  for (auto& [process, use] : by_process_) {
    const Moment last = std::min(now, use.last.value_or(now) + outage);
    ledger_.put(key("used", process), ticks_of(last));
    use.last = last;
    use_.last = std::max(use_.last, use.last);
  }
  for (auto& [process, since] : interrupted_)
    ledger_.put(key("interrupted", process), ticks_of(since = std::min(now, since + outage)));
}

void Loaders::note_refusal(pid_t process) {
  const std::lock_guard lock(mutex_);
  --use_.open_files;
  // The id 0 is kept, since another process behind it may have been loading a moment ago.
  if (--by_process_.at(process).open_files > 0 || process == 0) return;
  by_process_.erase(process);
  ledger_.erase(key("used", process));
}

void Loaders::note_passthrough() {
  const std::lock_guard lock(mutex_);
  if (!has_passed_through_) ledger_.put(prefix_ + "passed through", true);
  has_passed_through_ = true;
}

Loaders::Use Loaders::use() const {
  const std::lock_guard lock(mutex_);
  return use_;
}

void Loaders::forget_before(Moment time) {
  const std::lock_guard lock(mutex_);
  std::erase_if(by_process_, [&](const auto& entry) {
    const bool is_over = entry.second.open_files == 0 && entry.second.last < time;
    if (is_over) ledger_.erase(key("used", entry.first));
    return is_over;
  });
  std::erase_if(interrupted_, [&](const auto& entry) {
    const auto& [process, since] = entry;
    const bool is_over = process == 0 ? since < time : ::kill(process, 0) != 0 && errno == ESRCH;
    if (is_over) ledger_.erase(key("interrupted", process));
    return is_over;
  });
}

std::set<pid_t> Loaders::processes() const {
  const std::lock_guard lock(mutex_);
  std::set<pid_t> all;
  for (const auto& [process, use] : by_process_) all.insert(process);
  for (const auto& [process, since] : interrupted_) all.insert(process);
  return all;
}

void Loaders::interrupt(const std::set<pid_t>& processes) {
  const std::lock_guard lock(mutex_);
  for (const pid_t process : processes)
    ledger_.put(key("interrupted", process),
                ticks_of(interrupted_[process] = Moment::clock::now()));
}

bool Loaders::take_interruption(pid_t process) {
  const std::lock_guard lock(mutex_);
  return process == 0 ? interrupted_.contains(0) : interrupted_.erase(process) > 0;
}

void Loaders::note_told(pid_t process) {
  if (process != 0) ledger_.erase(key("interrupted", process));
}

}  // namespace graftfs
