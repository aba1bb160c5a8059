#pragma once

// A diffusion model has the names of its original code or those of Diffusers. An adapter may have
// either, and kohya's have underscores for dots.

#include "overlay/model/checkpoint.h"
#include "overlay/model/layout/name_map.h"

namespace graftfs {

// In a model that is one file, the denoiser's names start so.
inline constexpr std::string_view kDenoiserRoot = "model.diffusion_model.";

// Whether it is a tensor of a denoiser with its original names, which loaders read from one file.
bool is_of_original_denoiser(std::string_view name);

bool has_name_under(const Tensors& tensors, std::string_view prefix);

struct DiffusionModule {
  std::string path;  // In one of the two namings, with the root.
  std::vector<StoredRows> stored;
  bool swaps_halves = false;  // The model has the second half of its outputs first.
};

// The modules of the tensors whose names start with a root, under each name that they may go by.
class DiffusionModules {
 public:
  DiffusionModules(const Checkpoint& model, std::string_view root);

  // `path` lacks the root. Several modules are returned if it could mean any of them.
  std::vector<DiffusionModule> find(std::string_view path) const;

 private:
  using ByFlatPath = std::map<std::string, std::vector<DiffusionModule>>;

  std::string root_;
  ByFlatPath own_, translated_;
};

}  // namespace graftfs
