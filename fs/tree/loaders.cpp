#include "fs/tree/loaders.h"

#include <cerrno>
#include <csignal>

namespace graftfs {

void Loaders::note_open(pid_t process) {
  const std::lock_guard lock(mutex_);
  for (Use* use : {&use_, &by_process_[process]})
    *use = {use->open_files + 1, Moment::clock::now()};
}

void Loaders::note_close(pid_t process) {
  const std::lock_guard lock(mutex_);
  for (Use* use : {&use_, &by_process_.at(process)})
    *use = {use->open_files - 1, Moment::clock::now()};
}

void Loaders::note_refusal(pid_t process) {
  const std::lock_guard lock(mutex_);
  --use_.open_files;
  // Of 0, another may have been loading until a moment ago.
  if (--by_process_.at(process).open_files == 0 && process != 0) by_process_.erase(process);
}

Loaders::Use Loaders::use() const {
  const std::lock_guard lock(mutex_);
  return use_;
}

void Loaders::forget_before(Moment time) {
  const std::lock_guard lock(mutex_);
  std::erase_if(by_process_, [&](const auto& entry) {
    return entry.second.open_files == 0 && entry.second.last < time;
  });
  std::erase_if(interrupted_, [&](const auto& entry) {
    const auto& [process, since] = entry;
    return process == 0 ? since < time : ::kill(process, 0) != 0 && errno == ESRCH;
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
  for (const pid_t process : processes) interrupted_[process] = Moment::clock::now();
}

bool Loaders::take_interruption(pid_t process) {
  const std::lock_guard lock(mutex_);
  return process == 0 ? interrupted_.contains(0) : interrupted_.erase(process) > 0;
}

}  // namespace graftfs
