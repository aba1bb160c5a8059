#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "base/json.h"
#include "overlay/dialect/gguf/gguf_model.h"
#include "overlay/model/loader.h"
#include "overlay/model/warning.h"
#include "overlay/source/folder.h"
#include "overlay/tensor/tensor.h"

namespace graftfs {

inline constexpr std::string_view kConfigFile = "config.json";

// A file beside the weights. One of a source is opened only when it is shown or read.
struct OtherFile {
  FolderPtr folder;
  DataPtr content;  // Set instead of `folder` once a step has written the file.

  DataPtr open(const std::string& name) const;
};

// A whole config, template or tokenizer. Throws, naming `where`, past kMaxJsonBytes.
std::string read_small_file(const Data& data, std::string_view where);

// How a source stored its weights, so that an unchanged view can show them as they are.
struct StoredWeights {
  FolderPtr folder;
  std::vector<std::shared_ptr<const Shard>> shards;  // Those that could be read.
  std::optional<std::string> index;
  // False if a loader would not read these files as the model that graftfs found in them.
  bool sound = true;
  GgufKeys gguf_keys = {};
};

struct Family;

// What steps work on.
struct Checkpoint {
  Tensors tensors;
  std::map<std::string, OtherFile, std::less<>> files;
  std::shared_ptr<const StoredWeights> stored;  // Null for a view without `from`.
  // Set for a GGUF model, whose tensors have llama.cpp's names.
  std::optional<GgufModel> gguf;
  std::string stem = "model";
  Metadata metadata;  // For composed shards.
  // The `format` that every shard must declare, as MLX schemes ask.
  std::optional<std::string> required_format;
  std::optional<Loader> loader;                // The view's `for`.
  std::shared_ptr<const Family> architecture;  // The view's `architecture`, or null.
  // Each warning is given if its tensor reaches the finished view unchanged.
  std::vector<std::pair<Tensor, Warning>> doubts;

  // An empty object if there is no such file.
  Json read_json(std::string_view name = kConfigFile) const;
  // The same if it cannot be read, for a step that does not depend on it.
  Json try_read_json(std::string_view name = kConfigFile) const;
  // Leaves the file's bytes alone if it already holds `value`.
  void write_json(const Json& value, std::string_view name = kConfigFile);
};

// Those of its doubts that still hold.
std::vector<Warning> standing_doubts(const Checkpoint& model);

// A model's setting, from the top of its config or else from `text_config`. Null if it has none.
const Json* find_setting(const Json& config, std::string_view key);

}  // namespace graftfs
