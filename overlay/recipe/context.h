#pragma once

#include <functional>

#include "base/file.h"
#include "overlay/model/checkpoint.h"
#include "overlay/recipe/node.h"

namespace graftfs {

struct LoadRequest {
  enum class Kind : uint8_t {
    Model,
    Adapter,   // The adapter's file, whatever else the folder holds.
    FilesOnly  // No tensors; the source needs no weights.
  };

  Kind kind = Kind::Model;
  // If set, a remote shard is read only when the index gives it a tensor that is wanted, or that
  // belongs to the same module as one. The other tensors are absent.
  std::function<bool(std::string_view name)> wanted = {};
  // Whether a YAML or JSON file is a mergekit config, even if only files are wanted.
  bool may_be_merge = false;
};

// Lets a step load other sources and report to the user. A diagnostic's place defaults to the step.
class StepContext : public Diagnostics {
 public:
  virtual ~StepContext() = default;

  // Loads any source: a path, a Hub model, `view:NAME`, or the long form with pins.
  virtual Checkpoint load(const Node& source, const LoadRequest& request) = 0;

  // Expands `~` and `${VAR}` in a path of the recipe, and makes it absolute.
  virtual Path resolve_path(const Node& where, std::string_view path) = 0;
  virtual bool exists(const Path& path) = 0;

  // Reads a small file that the recipe names.
  virtual std::string read_input(const Node& where, const Path& path) = 0;

  // The step had `optional: true`, which is gone from its arguments.
  bool optional = false;
  unsigned threads = 1;  // How many the step may use. They must end before it returns.
};

// Returns the JSON value of `node`, with every `{$ref}`, `{$path}` and `{$text}` in it resolved.
Json resolve_value(const Node& node, StepContext& context);

}  // namespace graftfs
