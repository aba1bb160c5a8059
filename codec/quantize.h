#pragma once

// The arithmetic behind each Scheme, which checks the sizes of the spans. Every function returns
// false if a value or a scale is NaN or infinite.

#include "base/bytes.h"
#include "codec/dtype.h"

namespace graftfs {

struct GroupRun {
  Dtype dtype;
  ConstBytes values;  // Whole groups.
  size_t group_size;  // 16, 32, 64 or 128.
  unsigned bits;
  Bytes codes;
  Bytes scales;
};

bool quantize_mlx_affine(const GroupRun& run, Bytes biases);

// The formats whose scale follows from a group's largest magnitude.
enum class SymmetricFormat : uint8_t { Integer, Nvfp4, Mxfp4, MlxNvfp4, MlxMxfp4, MlxMxfp8 };

// Only Nvfp4 has a global scale.
bool quantize_symmetric(const GroupRun& run, SymmetricFormat format, float global_scale);

float nvfp4_global_scale(Dtype dtype, float largest_magnitude);

struct ScaleSearch {
  std::span<const float> importances;  // One for each column: finite, and not negative.
  Dtype scale_dtype;                   // E4M3 or E8M0 for codes of E2M1, and else the run's own.
  float global_scale = 1;
  Bytes biases = {};
};

// Improves a run of whole rows that one of the above has quantized. A group gets a new scale, bias
// and codes only if they lower its squared error, weighted by the importances.
void search_scales(const GroupRun& run, const ScaleSearch& search);

// E4M3 with a scale for each block. The blocks at the right and bottom edges may be partial.
struct BlockRun {
  Dtype dtype;
  ConstBytes values;  // Whole rows.
  size_t columns;
  size_t block_rows;
  size_t block_columns;
  Bytes codes;
  Bytes scales;
};

bool quantize_fp8(const BlockRun& run);

}  // namespace graftfs
