#pragma once

#include <string>
#include <vector>

namespace graftfs {

struct CommandLine {
  std::vector<std::string> words;
  bool names_folder = false;
};

// Replaces each {} by the folder, and each {{}} by {}. In JSON it does so only inside strings.
CommandLine with_folder(const std::vector<std::string>& words, const std::string& folder);

}  // namespace graftfs
