#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cerrno>

// Marks a function of libc that this library replaces.
#define GRAFTFS_REPLACES extern "C" __attribute__((visibility("default")))

namespace graftfs {

// The function that the program would call without this library.
template <typename Function>
class Next {
 public:
  explicit constexpr Next(const char* name) : name_(name) {}

  Function* find() {
    if (found_ == nullptr) found_ = reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name_));
    return found_;
  }
  // Null until find() has been called, which may allocate.
  Function* found() const { return found_; }

 private:
  const char* name_;
  std::atomic<Function*> found_ = nullptr;
};

// Makes `work` leave errno as it was, since the program must not see our own failures.
auto keeping_errno(const auto& work) {
  const int kept = errno;
  const auto result = work();
  errno = kept;
  return result;
}

}  // namespace graftfs
