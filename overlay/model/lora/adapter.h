#pragma once

#include <map>
#include <optional>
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

  const NamedTensor& any_tensor() const {
    return a ? *a : token_rows ? *token_rows : replacements.begin()->second;
  }
};

// A PEFT or mlx-lm adapter, whose tensors agree with each other and with its config. Factors have
// PEFT's layout, except that mlx-lm's experts have an extra first axis.
struct LoraAdapter {
  LoraAdapter(const Checkpoint& source, const ModelLayout& layout);

  bool from_mlx;
  LoraOptions options;
  std::map<std::string, AdaptedModule, std::less<>> modules;  // By their path in the model.
};

}  // namespace graftfs
