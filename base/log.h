#pragma once

#include <spdlog/logger.h>

namespace graftfs {

// The log of graftfs. It is not spdlog's default one, which may belong to a program that has loaded
// the library. It has no sink until one is added, which must be before any other thread logs.
inline spdlog::logger& logger() {
  // Never destroyed, since a thread may log as the process ends.
  static spdlog::logger& own = *new spdlog::logger("");
  return own;
}

}  // namespace graftfs
