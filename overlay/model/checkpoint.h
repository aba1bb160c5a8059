#pragma once

#include <any>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "base/json.h"
#include "overlay/diagnostic.h"
#include "overlay/source/folder.h"
#include "overlay/tensor/tensor.h"

namespace graftfs {

inline constexpr std::string_view kConfigFile = "config.json";

// A file beside the weights. A source's file is opened only when it is shown or read.
struct OtherFile {
  FolderPtr folder;
  DataPtr content;        // Set instead of `folder` once a step has written the file.
  bool is_named = false;  // The recipe has chosen it by `keep`, or edited it.

  DataPtr open(const std::string& name) const;
};

// Reads a whole config, template or tokenizer. Throws, naming `where`, past kMaxJsonBytes.
std::string read_small_file(const Data& data, std::string_view where);

// How a source stored its weights, so that an unchanged view can show them as they are.
struct StoredWeights {
  FolderPtr folder;
  std::string label;
  std::vector<std::shared_ptr<const Shard>> shards;  // Only the shards that could be read.
  std::optional<std::string> index;
  // False if a loader would not read these files as the model that graftfs found in them.
  bool sound = true;
  std::any header = {};  // Checkpoint::header, as it was read.
  // Set for a training checkpoint: where its save lies in `folder`, as "" or "actor/".
  std::optional<std::string> save_prefix = {};
};

// What the steps did with the adapters that lie in the source's folder.
struct AdapterHistory {
  std::optional<Digest> merged_unasked;  // The weights of the one that was merged before a step.
  std::vector<Digest> held;  // The same for those whose factors a training checkpoint had too.
  bool is_chosen = false;    // A `lora` step named one, so the others are alternatives.
  std::map<std::string, std::string> unfit;  // By folder, why the view cannot keep it.
};

// A weight as it was before it was decoded, and as it was right after.
struct DecodedWeight {
  Tensor stored, decoded;
  // What only a quantized model uses, as KV-cache scales, by the name after their layer's.
  std::vector<NamedTensor> companions = {};
  // Set if `quantize: same` has encoded the changed weight, which is then `stored`: its values.
  std::optional<Tensor> wanted = {};
};

using DecodedWeights = std::map<std::string, std::shared_ptr<const DecodedWeight>, std::less<>>;

class Family;
class Dialect;
class Ancestry;

const Dialect& transformers_dialect();

// A checkpoint is the model that steps work on: its tensors, and the files beside them.
struct Checkpoint {
  Tensors tensors;
  std::map<std::string, OtherFile, std::less<>> files;
  std::shared_ptr<const StoredWeights> stored;  // Null for a view without `from`.
  const Dialect* dialect = &transformers_dialect();
  bool is_converted = false;    // A step gave it that dialect, so its shards may not say so.
  std::any header;              // Settings stored with the tensors. Only the dialect can read them.
  bool has_new_tokens = false;  // A step replaced the tokenizer, or changed the count of rows.
  std::string stem = "model";
  std::string name;                         // What people call the model, or "".
  Metadata metadata;                        // For composed shards.
  std::optional<Loader> loader;             // The view's `for`.
  std::vector<std::string> allowed;         // The view's `allow`.
  std::shared_ptr<const Family> overrides;  // The view's `architecture`, or null.
  std::optional<Dtype> cast_dtype;          // What a step gave all weights, for a later config.
  std::string dtype_before_decoding;  // What the config said, if `dequantize` has changed that.
  AdapterHistory adapters;
  DecodedWeights decoded;  // By the name that the weight has now.
  // What the model was when it was loaded. It is set only where an imatrix may need it.
  std::shared_ptr<const Ancestry> ancestry;
  // Each is reported only if its tensor reaches the finished view, since a later step may mend it.
  std::vector<std::pair<Tensor, Diagnostic>> deferred;

  // Returns an empty object if there is no such file.
  Json read_json(std::string_view name = kConfigFile) const;

  // Returns an empty object for an unreadable file too. Use it in a step that can do without it.
  Json try_read_json(std::string_view name = kConfigFile) const;

  // Leaves the file's bytes alone if it already holds `value`.
  void write_json(const Json& value, std::string_view name = kConfigFile);
};

std::vector<std::string> names_in(const Tensors& tensors);

void report_deferred(const Checkpoint& model, Diagnostics& diagnostics);

}  // namespace graftfs
