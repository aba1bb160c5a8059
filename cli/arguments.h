#pragma once

#include <optional>
#include <string>
#include <vector>

#include "overlay/recipe/recipe.h"

namespace graftfs {

// A parsed command line. Each command reads the fields of the flags it takes.
struct Arguments {
  std::string command;          // As "mount" or "cache ls".
  std::vector<Target> targets;  // Two for diff.
  Path folder;                  // DIR

  std::optional<Path> cache;
  std::optional<uint64_t> cache_size;
  unsigned threads = 1;
  std::optional<std::string> view;
  bool strict = false;
  bool json = false;
  std::string log_level = "info";

  // mount, run, export and unmount
  bool foreground = false;
  std::vector<std::string> mount_options;
  bool symlinks = false;
  bool lazy = false;
  bool force = false;
  std::vector<std::string> program;
  bool write_manifest = false;

  // ls, plan, diff and verify
  std::optional<std::string> pattern;
  bool all = false;
  bool values = false;
  std::optional<Path> manifest;

  // warm
  unsigned part = 0, parts = 1;
  bool copies = false;
};

// Null if the command line only asked for help or the version, which has been printed.
std::optional<Arguments> parse_arguments(int argc, char** argv);

}  // namespace graftfs
