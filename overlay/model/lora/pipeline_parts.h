#pragma once

// One file may adapt several parts of a diffusion pipeline, and a model is usually one of them.

#include "overlay/model/lora/adapter.h"

namespace graftfs {

// A name in such a file, cut after the prefix that gives its part.
struct PartName {
  std::string_view part, rest;
  bool has_prefix;  // Without one, the name is the denoiser's.
};

PartName cut_at_part(std::string_view name);

// Finds the stored rows of the modules that belong to the model, and reports and drops the others.
void place_in_pipeline(LoraAdapter& adapter, const Checkpoint& model, const PartChoice& choice,
                       Diagnostics& diagnostics);

}  // namespace graftfs
