#pragma once

#include <cstdint>

#include "base/file.h"

namespace graftfs {

// What graftfs may assume of a kind of file system.
struct FileSystem {
  // Where a file's inode number and change time tell it from every other file.
  enum class Inodes : uint8_t {
    // They may be made up, as in an image or by a FUSE daemon.
    InOneMount,
    // Each instance numbers its files from the start, and ends with the host's memory.
    InOneInstance,
    // Anywhere, unless the time is a whole second, as the tools that build images write it.
    OnDisk,
    // The same, if the layer beneath keeps birth times, which image formats do not.
    InLayer,
    // The same, and hosts that share the file must agree on its identity in any case.
    OnServer,
    // Anywhere: it cannot be an image, and may well count in whole seconds.
    InCluster
  };

  Inodes inodes = Inodes::InOneMount;
  // Whether every write passes through this kernel, so that inotify and leases see it.
  bool is_local = false;
  // Whether it may lie on another file system, which the kernel allows only two deep.
  bool is_stacked = false;

  // `type` is statfs's.
  static FileSystem of_type(uint32_t type);
  static FileSystem of(const File& file);
  // That of the nearest folder that exists.
  static FileSystem at(const Path& path);
};

}  // namespace graftfs
