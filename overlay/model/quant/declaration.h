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
  std::string name;  // Of the method, for messages.
  Json config;       // MLX's `quantization`, else `quantization_config`. Null if absent.
  Json side_file;    // ModelOpt's hf_quant_config.json. Null if absent.
};

Declaration read_declaration(const Checkpoint& checkpoint);
// Writes to the places that hold a declaration now, else to the usual ones.
void write_declaration(Checkpoint& checkpoint, const Declaration& declaration);
void erase_declaration(Checkpoint& checkpoint);

// 0 unless it is a positive size.
uint64_t count_in(const Json& value);
std::vector<std::string> texts_in(const Json& list);

}  // namespace graftfs
