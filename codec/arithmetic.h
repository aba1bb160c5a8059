#pragma once

// Element-wise SIMD kernels. Byte spans need no alignment. A kernel that returns bool returns
// false when an input is NaN or infinite or a result overflows; its output is then unspecified.

#include "base/bytes.h"
#include "codec/dtype.h"

namespace graftfs {

// Exact widening of BF16, F16, F32 and every F8 dtype. NaN and infinity are carried through.
void widen(Dtype dtype, ConstBytes in, std::span<float> out);

inline std::vector<float> floats_in(Dtype dtype, ConstBytes in) {
  std::vector<float> values(in.size() / dtype_width(dtype));
  widen(dtype, in, values);
  return values;
}

// Rounds to BF16, F16 or F32, ties to even.
[[nodiscard]] bool narrow(std::span<const float> in, Dtype dtype, Bytes out);

// widen then narrow, in one pass. Both dtypes are BF16, F16 or F32.
[[nodiscard]] bool convert(Dtype from, ConstBytes in, Dtype to, Bytes out);

// Takes any dtype; those without NaN or infinity are always finite.
[[nodiscard]] bool all_finite(Dtype dtype, ConstBytes in);

// The largest magnitude in BF16, F16 or F32 data. Not finite if any element is not.
float largest_magnitude(Dtype dtype, ConstBytes in);

// out = T(in + value) and out = T(in * value), computed in F32.
[[nodiscard]] bool add_constant(Dtype dtype, ConstBytes in, float value, Bytes out);
[[nodiscard]] bool multiply_constant(Dtype dtype, ConstBytes in, float value, Bytes out);

struct WeightedTerm {
  Dtype dtype;
  ConstBytes values;
  float weight;
};

// out = T(w0 * x0 + w1 * x1 + ...), left to right, each product and sum rounded to F32.
[[nodiscard]] bool weighted_sum(std::span<const WeightedTerm> terms, Dtype dtype, Bytes out);

}  // namespace graftfs
