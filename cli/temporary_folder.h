#pragma once

#include "base/file.h"

namespace graftfs {

// A folder that does not outlive this process, even if that is killed: a second process waits for
// its end, and then unmounts and removes the folder. Make it before any thread is started.
class TemporaryFolder {
 public:
  // Only chooses the name, so that a refusal or Ctrl-C while planning leaves nothing.
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const Path& path() const { return path_; }
  void create() const;

 private:
  Path path_;
  File lifeline_;  // The sweeper acts when this closes.
  pid_t sweeper_ = 0;
};

}  // namespace graftfs
