#pragma once

// Which type each tensor gets, as llama-quantize chooses without an importance matrix.

#include <array>

#include "overlay/model/checkpoint.h"

namespace graftfs {

struct Mix {
  // Which values and down projections get more bits.
  enum class Favours : uint8_t { None, FirstLayers, SpreadLayers };

  std::string_view name;
  uint32_t file_type;
  Dtype dtype;
  Favours favours = Favours::None;
};

inline constexpr auto kMixes = std::to_array<Mix>({
    {"gguf-bf16", 32, Dtype::BF16},
    {"gguf-f16", 1, Dtype::F16},
    {"gguf-q8_0", 7, Dtype::Q8_0},
    {"gguf-q4_0", 2, Dtype::Q4_0},
    {"gguf-q4_k_s", 14, Dtype::Q4_K, Mix::Favours::FirstLayers},
    {"gguf-q4_k_m", 15, Dtype::Q4_K, Mix::Favours::SpreadLayers},
    {"gguf-q5_k_m", 17, Dtype::Q5_K, Mix::Favours::SpreadLayers},
    {"gguf-q6_k", 18, Dtype::Q6_K},
});

// False for what llama.cpp wants in F32: vectors, norms, routers and convolutions.
bool takes_part_in_mix(std::string_view name, const Tensor& tensor);

// For a GGUF model. MXFP4 stays. Returns notes on the tensors that got another type than they
// should.
std::vector<std::string> apply_mix(Checkpoint& model, const Mix& mix);

}  // namespace graftfs
