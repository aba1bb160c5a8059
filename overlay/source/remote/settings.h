#pragma once

#include <chrono>
#include <string>

#include "base/file.h"

namespace graftfs {

struct HubToken {
  std::string text;    // Empty without one.
  std::string origin;  // The variable or file that holds it.

  static HubToken from_environment();
};

// What the environment says about the Hub, read as huggingface_hub reads it.
struct HubSettings {
  std::string endpoint;
  Path user_cache;
  bool offline = false;
  std::string ca_file, ca_folder;        // Empty for the system's.
  std::chrono::seconds stall_timeout{};  // A transfer that is silent for this long is retried.
  std::chrono::seconds read_deadline{};  // For all the tries of one read of a mounted file.

  static HubSettings from_environment();
};

}  // namespace graftfs
