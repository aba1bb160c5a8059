#pragma once

#include <optional>
#include <string>

#include "codec/dtype.h"

namespace graftfs {

// The dtype that holds `dtype`'s values in a .npy file: itself, or F32 for BF16 and FP8. None
// for the dtypes narrower than a byte.
std::optional<Dtype> npy_dtype(Dtype dtype);

// What numpy writes before the data (format version 1.0), for a dtype that npy_dtype returned.
std::string npy_header(Dtype dtype, const Shape& shape);

}  // namespace graftfs
