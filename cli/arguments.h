#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fs/target/open_target.h"
#include "fs/tree/mount_options.h"
#include "overlay/plan/recipe.h"

namespace graftfs {

// A parsed command line. Each command reads the fields of the flags it takes.
struct Arguments {
  std::vector<std::string> words;  // As they were typed, without the program's name.
  std::string command;             // As "mount" or "cache ls".
  std::vector<Target> targets;     // Two for diff.
  Path folder;                     // DIR

  std::optional<Path> cache;
  std::optional<uint64_t> cache_size;
  unsigned threads = 1;
  std::optional<std::string> view, loader, shard_size;
  std::vector<std::string> allowed;
  bool strict = false;
  bool json = false;
  std::string log_level = "info";
  std::optional<Path> log_file;

  // mount, run, export and unmount
  bool foreground = false;
  MountOptions mount;
  bool symlinks = false;
  bool lazy = false;
  bool watch = false;
  bool force = false;
  bool no_mount = false;
  bool linger = false;
  bool thin = false;
  bool warm = false, no_warm = false;
  std::optional<mode_t> umask;
  std::vector<std::string> program;
  bool write_manifest = false;

  // ls, plan, diff and verify
  std::optional<std::string> pattern;
  bool all = false;
  bool values = false;
  bool sorts_by_change = false;
  std::optional<Path> manifest;

  // schemes
  std::optional<uint64_t> fit;

  // steps
  std::optional<std::string> step;

  // warm
  unsigned part = 0, parts = 1;
  bool copies = false;

  // The library
  bool store = false, offline = false;
};

// What the flags ask of OpenTarget. Its warnings go to the log.
OpenOptions open_options(const Arguments& arguments, Reads reads = Reads::Data);

// Null if the command line only asked for help or the version, which has been printed. If another
// process was given this command line, `origin` has its working folder and piped recipe.
std::optional<Arguments> parse_arguments(std::vector<std::string> words,
                                         const Target* origin = nullptr);

// Parses the target and flags that the library is given. `origin` is as above.
Arguments parse_open_arguments(std::vector<std::string> words, const Target& origin);

}  // namespace graftfs
