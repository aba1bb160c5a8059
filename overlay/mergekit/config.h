#pragma once

// A mergekit config, checked and brought into one form: modules of slices of sources.

#include "overlay/mergekit/settings.h"

namespace graftfs {

struct ModelReference {
  std::string label;  // As it was written. Equal labels are one model.
  Node source;
  std::optional<Node> adapter;
  std::optional<std::string> architecture;  // `override_architecture`
};

// Models are named by their place in MergeConfig::models.
struct SliceSource {
  Node place;
  size_t model;
  uint64_t first_layer = 0;
  MergeSettings settings = {};
};

struct MergeSlice {
  Node place;
  std::vector<SliceSource> sources = {};
  std::optional<size_t> base = {};  // Among `sources`. Null if the method takes none.
  uint64_t layers = 0;              // 0 for `models`, which have all their layers.
  MergeSettings settings = {};
};

struct MergeModule {
  Node name;
  std::vector<MergeSlice> slices = {};
  MergeSettings settings = {};

  bool is_sliced() const { return slices.front().layers != 0; }
};

// An entry of `tokenizer.tokens`.
struct TokenSource {
  Node token;
  std::optional<size_t> model = {};  // Null for zeros.
  std::optional<Node> own_token = {}, own_id = {};
  bool force = false;
};

struct TokenizerChoice {
  Node place;
  std::optional<ModelReference> source = {};  // Null for the base's.
  std::vector<TokenSource> tokens = {};
  uint64_t pad_to_multiple_of = 1;
  bool has_base = false;  // Whose rows then stand in for those that a model lacks.
};

struct MergeConfig {
  Node document;
  const MergeMethod* method = nullptr;
  // The first gives the result its config and files: the base, or else the first that is named.
  std::vector<ModelReference> models = {};
  std::vector<MergeModule> modules = {};
  MergeSettings settings = {};
  std::optional<Dtype> dtype = {}, out_dtype = {};
  std::optional<TokenizerChoice> tokenizer = {};
  std::optional<Node> chat_template = {};
  int64_t seed = 0;
  std::vector<Node> filters = {};  // Of the parameters at every level.
};

inline constexpr std::string_view kDefaultModule = "default";

inline bool is_merge_config(const Node& node) { return node.find("merge_method") != nullptr; }

MergeConfig parse_merge_config(const Node& document, StepContext& context);

}  // namespace graftfs
