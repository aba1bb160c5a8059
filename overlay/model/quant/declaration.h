#pragma once

#include <string>
#include <vector>

#include "overlay/model/checkpoint.h"

namespace graftfs {

enum class QuantMethod : uint8_t {
  Undeclared,
  Mlx,
  CompressedTensors,
  Fp8,
  Mxfp4,
  ModelOpt,
  Ggml,  // Its weights declare themselves, by their dtypes.
  Other
};

// What a model's JSON files say about its quantization.
struct Declaration {
  QuantMethod method = QuantMethod::Undeclared;
  std::string name;  // The method's name, for messages.
  Json config;       // MLX's `quantization`, else `quantization_config`. Null if absent.
  Json side_file;    // ModelOpt's hf_quant_config.json. Null if absent.
};

Declaration read_declaration(const Checkpoint& checkpoint);

// Writes to the places that hold a declaration now, else to the usual ones.
void write_declaration(Checkpoint& checkpoint, const Declaration& declaration);
void erase_declaration(Checkpoint& checkpoint);

// Returns the value if it is a positive integer of at most 2^30, and otherwise 0.
uint64_t count_in(const Json& value);
std::vector<std::string> texts_in(const Json& list);

}  // namespace graftfs
