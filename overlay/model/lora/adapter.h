#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "overlay/model/layout/model_layout.h"
#include "overlay/model/lora/options.h"

namespace graftfs {

// What an adapter holds for one module. Each tensor comes with its name in the adapter's file.
struct AdaptedModule {
  std::string path;  // As the adapter's config knows it, whatever the model calls it.
  std::optional<NamedTensor> a, b, bias, magnitude;
  std::optional<NamedTensor> token_rows;  // New values for a few rows of an embedding.
  bool embedding = false, convolution = false;
  // Tensors that take the place of the module's own, by parameter: "weight", "bias" and so on.
  std::map<std::string, NamedTensor> replacements;
  std::vector<StoredRows> stored;  // The weight's rows, if the format has found them itself.

  const NamedTensor& any_tensor() const {
    return a ? *a : token_rows ? *token_rows : replacements.begin()->second;
  }
};

// How a format ends the name of one of a module's tensors.
struct LoraRole {
  std::string_view suffix;
  std::optional<NamedTensor> AdaptedModule::*slot;
  bool embedding = false;
};

// What the user said of an adapter that may have factors for several parts of a pipeline.
struct PartChoice {
  std::string part = {};  // Which of them the model is, or "".
  bool optional = false;  // The adapter may have none for the model.
};

struct LoraAdapter;

// A way in which a trainer saves an adapter. adapter_formats.cpp lists them.
struct AdapterFormat {
  bool (*recognises)(const Checkpoint& source);
  void (*read)(LoraAdapter& adapter, const Checkpoint& source, const ModelLayout& layout);
  std::string_view scale_setting;  // Where it keeps the scale, for messages.
  bool rounds_delta = false;       // Its library rounds B·A to the weight's dtype before it adds.
  // Null if the modules have the names that transformers or mlx-lm gives them.
  void (*place)(LoraAdapter& adapter, const Checkpoint& model, const PartChoice& choice,
                Diagnostics& diagnostics) = nullptr;
};

// An adapter whose tensors agree with each other and with its settings. Factors have PEFT's layout,
// except that mlx-lm's experts have an extra first axis.
struct LoraAdapter {
  LoraAdapter(const Checkpoint& source, const ModelLayout& layout);

  // Keeps the modules that are meant for this model, under its paths. It comes after any renaming.
  void place(const Checkpoint& model, const PartChoice& choice, Diagnostics& diagnostics);

  AdaptedModule& module_at(const std::string& path);

  // Gives the tensor to its module. Returns false if `key`, its plain name, has none of the roles.
  bool add_factor(const std::string& key, std::span<const LoraRole> roles,
                  const NamedTensor& stored);

  const AdapterFormat* format;
  LoraOptions options{Json::object()};
  std::map<std::string, AdaptedModule, std::less<>> modules;  // By their path in the model.
};

// These serve the formats' readers.

[[noreturn]] void refuse_adapter_twins(const NamedTensor& first, const NamedTensor& second);

// A convolution's B is 1 by 1, so its A is a matrix over the inputs and the kernel together.
void flatten_convolution(AdaptedModule& module);

// Throws unless the module has no factors, or two that make a product. Returns whether it has them.
bool check_factors(const AdaptedModule& module, bool may_be_stacks = false);

}  // namespace graftfs
