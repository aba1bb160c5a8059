#pragma once

#include <unistd.h>

#include <cstring>
#include <fstream>
#include <memory>

#include "api/graftfs.h"
#include "tests/eager_model.h"

namespace graftfs::api_tests {

// A working folder for one test.
struct Scratch {
  Scratch() {
    std::filesystem::create_directories(root);
    std::filesystem::current_path(root);
  }
  ~Scratch() {
    std::filesystem::current_path(root.parent_path());
    std::filesystem::remove_all(root);
  }

  const Path root =
      std::filesystem::temp_directory_path() / fmt::format("graftfs-library-{}", ::getpid());
};

inline bool run_graftfs(const std::string& arguments) {
  return std::system(fmt::format("timeout 60 '{}' {} --log-level error", GRAFTFS_PROGRAM, arguments)
                         .c_str()) == 0;
}

using OpenView = std::unique_ptr<graftfs_view, decltype(&graftfs_close)>;

inline OpenView open_view(std::vector<const char*> words, const char* recipe = nullptr) {
  words.insert(words.end(), {"--cache", "cache"});
  return {graftfs_open(words.data(), words.size(), recipe), graftfs_close};
}

inline std::span<const graftfs_tensor> tensors_of(const OpenView& view) {
  size_t count = 0;
  const graftfs_tensor* first = graftfs_tensors(view.get(), &count);
  return {first, count};
}

struct StoredTensor {
  std::string dtype;
  Shape shape;
  std::string bytes;
};
using StoredTensors = std::map<std::string, StoredTensor>;

inline StoredTensors read_export(const Path& folder) {
  StoredTensors tensors;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().extension() != ".safetensors") continue;
    const std::string bytes = read_file(entry.path(), kGiB);
    uint64_t length = 0;
    std::memcpy(&length, bytes.data(), sizeof length);
    Json header = Json::parse(bytes.substr(sizeof length, length));
    header.erase("__metadata__");
    for (const auto& item : header.items()) {
      const Json& facts = item.value();
      const uint64_t begin = facts["data_offsets"][0], end = facts["data_offsets"][1];
      tensors[item.key()] = {facts["dtype"].get<std::string>(), facts["shape"].get<Shape>(),
                             bytes.substr(sizeof length + length + begin, end - begin)};
    }
  }
  return tensors;
}

}  // namespace graftfs::api_tests
