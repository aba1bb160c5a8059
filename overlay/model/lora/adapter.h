#pragma once

#include <map>
#include <optional>
#include <string>

#include "overlay/model/checkpoint.h"
#include "overlay/model/lora/options.h"

namespace graftfs {

// What an adapter holds for one module. Each tensor comes with its name in the adapter's file.
struct AdaptedModule {
  std::string path;  // As the adapter's config knows it, whatever the model calls it.
  std::optional<NamedTensor> a, b, bias, magnitude;
  bool embedding = false;
  // Tensors that take the place of the module's own, by parameter: "weight", "bias" and so on.
  std::map<std::string, NamedTensor> replacements;

  const NamedTensor& any_tensor() const { return a ? *a : replacements.begin()->second; }
};

// A PEFT adapter whose tensors agree with each other and with its config.
struct LoraAdapter {
  explicit LoraAdapter(const Checkpoint& source);

  LoraOptions options;
  std::map<std::string, AdaptedModule, std::less<>> modules;  // By their path in the model.
};

}  // namespace graftfs
