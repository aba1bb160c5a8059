#pragma once

#include <memory>
#include <string>

#include "codec/decode.h"
#include "overlay/model/quant/declaration.h"

namespace graftfs {

// What a declaration says about one weight: a config group without its targets, an MLX override,
// or the settings of the whole model.
struct QuantSettings {
  Json json;
  // Settings that a loader treats alike have the same key. It is empty if the config says nothing.
  std::string key;
};

using SettingsPtr = std::shared_ptr<const QuantSettings>;

// How a quantized weight is stored.
struct QuantFormat {
  enum class Offsets : uint8_t { None, LikeScales, SignedBytes, PackedAlongRows };

  std::shared_ptr<const Declaration> declaration;  // From the weight's source model.
  SettingsPtr settings;
  std::string name;     // Short, as "mlx-q4", "fp8-block" or "gptq".
  std::string problem;  // Why it cannot be decoded. If so, the fields below mean nothing.

  Encoding encoding{};      // A group size of 0 stands for the whole row.
  uint64_t block_rows = 1;  // Rows that share their scales; 0 for all rows of a matrix.
  Offsets offsets = Offsets::None;
  bool transposed = false;        // The codes have the weight's last two axes swapped.
  uint64_t scales_per_scale = 0;  // If the scales are quantized too, how many share a scale.
};

// Returns null for a plain or absent tensor.
const QuantFormat* format_of(const Tensor& tensor);

bool is_plain(const Tensor& tensor);

// Returns all that a config has to know of a tensor: "" if it is plain, or else its settings.
std::string stored_state(const Tensor& tensor);

// Whether a loader reads both in the same way.
bool same_format(const QuantFormat& left, const QuantFormat& right);

enum class PartRole : uint8_t {
  Codes,
  Scales,
  Offsets,
  GlobalScale,
  GroupIndex,
  WeightShape,
  Other
};

PartRole role_of(const QuantizedPart& part);

// Returns null if the weight has no such part.
const Tensor* find_part(const Quantized& weight, PartRole role);

// A part that runs along the weight's rows has the weight's leading axes, and one row for every
// so many rows of the weight: 1, or the height of a block (a matrix's last block may be short).
// Returns that number, or 0 for a part that cannot be cut or joined along leading axes: one that
// describes the whole weight (a global scale, its shape), or any part of a format that is not
// understood or not stored in rows.
uint64_t weight_rows_per_row(const QuantFormat& format, const QuantizedPart& part);

// Makes the WeightShape part for a weight of this shape.
Tensor weight_shape_part(const Shape& shape);

}  // namespace graftfs
