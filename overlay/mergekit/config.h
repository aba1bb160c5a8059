#pragma once

// A mergekit config is checked and brought into one form: modules hold slices, which hold sources.

#include "overlay/mergekit/settings.h"

namespace graftfs {

struct ModelReference {
  std::string label;  // As it was written. Equal labels are one model.
  Node source;
  std::optional<Node> adapter;
  std::optional<std::string> architecture;  // `override_architecture`
};

// `model` is an index into MergeConfig::models.
struct SliceSource {
  Node place;
  size_t model;
  uint64_t first_layer = 0;
  MergeSettings settings = {};
};

struct MergeSlice {
  Node place;
  std::vector<SliceSource> sources = {};
  std::optional<size_t> base = {};  // An index into `sources`, if the method takes a base.
  uint64_t layers = 0;  // A slice of no layers may still give the embedding or the head.
  MergeSettings settings = {};
};

struct MergeModule {
  Node name;
  std::vector<MergeSlice> slices = {};
  MergeSettings settings = {};
  bool is_sliced = false;  // If not, its one slice has all the layers of `models`.
};

// An entry of `tokenizer.tokens`.
struct TokenSource {
  Node token;
  std::optional<size_t> model = {};  // If null, the row is zeros.
  std::optional<Node> own_token = {}, own_id = {};
  bool force = false;
};

struct TokenizerChoice {
  Node place;
  std::optional<ModelReference> source = {};  // If null, the base's tokenizer is used.
  std::vector<TokenSource> tokens = {};
  uint64_t pad_to_multiple_of = 1;
  bool is_union = false;  // The base's tokenizer gains the tokens of the other models.
  bool has_base = false;  // If set, the base's rows stand in for any that a model lacks.
};

struct MergeConfig {
  Node document;
  const MergeMethod* method = nullptr;
  // The first model gives the result its config and files. It is the base, or else the first named.
  std::vector<ModelReference> models = {};
  std::vector<MergeModule> modules = {};
  MergeSettings settings = {};
  std::optional<Dtype> dtype = {}, out_dtype = {};
  std::optional<TokenizerChoice> tokenizer = {};
  std::optional<Node> chat_template = {};
  int64_t seed = 0;
  std::vector<Node> filters = {};  // The filters of `parameters` at every level.
};

inline constexpr std::string_view kDefaultModule = "default";

inline bool is_merge_config(const Node& node) { return node.find("merge_method") != nullptr; }

// Leaves out the keys at a config's top that mean nothing to a merge.
Node without_ignored_keys(const Node& config);

MergeConfig parse_merge_config(const Node& document, StepContext& context);

}  // namespace graftfs
