#include "fs/tree/loaders.h"

#include <cerrno>
#include <csignal>

namespace graftfs {

void Loaders::note_open(pid_t process, uint64_t file) {
  const std::lock_guard lock(mutex_);
  for (Use* use : {&use_, &by_process_and_file_[{process, file}]})
    *use = {use->open_files + 1, Moment::clock::now()};
}

void Loaders::note_close(pid_t process, uint64_t file) {
  const std::lock_guard lock(mutex_);
  for (Use* use : {&use_, &by_process_and_file_.at({process, file})})
    *use = {use->open_files - 1, Moment::clock::now()};
}

void Loaders::note_refusal(pid_t process, uint64_t file) {
  note_close(process, file);
  const std::lock_guard lock(mutex_);
  std::erase_if(by_process_and_file_, [&](const auto& entry) {
    return entry.first.first == process && entry.second.open_files == 0;
  });
}

Loaders::Use Loaders::use() const {
  const std::lock_guard lock(mutex_);
  return use_;
}

void Loaders::forget_before(Moment time) {
  const std::lock_guard lock(mutex_);
  std::erase_if(by_process_and_file_, [&](const auto& entry) {
    return entry.second.open_files == 0 && entry.second.last < time;
  });
  std::erase_if(interrupted_, [](pid_t process) {
    return process != 0 && ::kill(process, 0) != 0 && errno == ESRCH;
  });
}

std::set<pid_t> Loaders::users_of(const std::set<uint64_t>& files) const {
  const std::lock_guard lock(mutex_);
  std::set<pid_t> users = interrupted_;
  for (const auto& [key, use] : by_process_and_file_)
    if (files.contains(key.second)) users.insert(key.first);
  return users;
}

void Loaders::interrupt(const std::set<pid_t>& processes) {
  const std::lock_guard lock(mutex_);
  interrupted_.insert(processes.begin(), processes.end());
}

bool Loaders::take_interruption(pid_t process) {
  const std::lock_guard lock(mutex_);
  return interrupted_.erase(process) > 0;
}

}  // namespace graftfs
