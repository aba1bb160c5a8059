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

// Lenient readers of a dotted path: a value of another type counts as absent.
const Json& value_at(const Json& root, std::string_view path);  // Null if absent.
std::string text_at(const Json& root, std::string_view path);   // Empty if absent.
uint64_t count_in(const Json& value);                           // 0 unless a positive size.
std::vector<std::string> texts_in(const Json& list);

}  // namespace graftfs
