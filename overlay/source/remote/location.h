#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace graftfs {

// hf://org/name[@revision][/subfolder]
struct HubLocation {
  std::string repository;
  std::string revision;
  std::string subfolder;  // May name one .safetensors file instead. Empty for the top.

  // Null unless `text` has that form, or is a model's address on huggingface.co. Without a scheme,
  // only org/name is read, with an optional revision: anything longer is more likely a local path.
  static std::optional<HubLocation> parse(std::string_view text);
  std::string text() const;
};

bool is_git_hash(std::string_view text);

}  // namespace graftfs
