#include "codec/arithmetic.h"

#include <algorithm>
#include <cmath>

#include "codec/dtype.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/arithmetic.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

// out = To(change(in)). A NaN or infinity in the input stays one, so checking results is enough.
template <Dtype From, Dtype To, typename Change>
HWY_INLINE bool map_elements(ConstBytes in, Bytes out, const Change& change) {
  const size_t count = in.size() / kWidth<From>;
  HWY_ASSERT(out.size() >= count * kWidth<To>);
  Peak peak;
  for_each_vector(count, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
    const Floats result = change(load<From>(in.data() + i * kWidth<From>, lanes));
    peak.add(result);
    store<To>(result, out.data() + i * kWidth<To>, lanes);
  });
  return peak.fits<To>();
}

bool convert_kernel(Dtype from, ConstBytes in, Dtype to, Bytes out) {
  return with_plain_float(from, [&]<Dtype From>(DtypeTag<From>) HWY_ATTR {
    return with_plain_float(to, [&]<Dtype To>(DtypeTag<To>) HWY_ATTR {
      return map_elements<From, To>(in, out, [](Floats x) GRAFTFS_INLINE { return x; });
    });
  });
}

// T(in * factor + addend). A factor of 1 and an addend of -0 change no value, not even a zero.
bool linear_kernel(Dtype dtype, ConstBytes in, float factor, float addend, Bytes out) {
  return with_plain_float(dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    return map_elements<T, T>(in, out, [factor, addend](Floats x) GRAFTFS_INLINE {
      return x * floats(factor) + floats(addend);
    });
  });
}

float largest_magnitude_kernel(Dtype dtype, ConstBytes in) {
  return with_plain_float(dtype, [in]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    Peak peak;
    add_to_peak<T>(in.data(), in.size() / kWidth<T>, peak);
    return peak.value();
  });
}

// `sums` has room for whole vectors.
template <Dtype T>
void add_term(const std::byte* values, size_t count, float weight, float* sums) {
  for_each_vector(count, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
    const Floats product = floats(weight) * load<T>(values + i * kWidth<T>, lanes);
    store_aligned(load_aligned(sums + i) + product, sums + i);
  });
}

bool weighted_sum_kernel(std::span<const WeightedTerm> terms, Dtype dtype, Bytes out) {
  constexpr size_t kTile = 2048;
  const size_t width = dtype_width(dtype);
  const size_t total = out.size() / width;
  HWY_ALIGN float sums[kTile];
  for (size_t first = 0; first < total; first += kTile) {
    const size_t count = std::min(kTile, total - first);
    std::ranges::fill(sums, -0.0F);  // +0 would turn a sum of -0 into +0.
    for (const WeightedTerm& term : terms) {
      with_plain_float(term.dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
        HWY_ASSERT(term.values.size() >= total * kWidth<T>);
        add_term<T>(term.values.data() + first * kWidth<T>, count, term.weight, sums);
      });
    }
    const ConstBytes tile = std::as_bytes(std::span(sums, count));
    if (!convert_kernel(Dtype::F32, tile, dtype, out.subspan(first * width))) return false;
  }
  return true;
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(convert_kernel);
HWY_EXPORT(linear_kernel);
HWY_EXPORT(largest_magnitude_kernel);
HWY_EXPORT(weighted_sum_kernel);

void widen(Dtype dtype, ConstBytes in, std::span<float> out) {
  if (const Float8Values* values = float8_values(dtype)) {
    HWY_ASSERT(out.size() >= in.size());
    std::ranges::transform(in, out.begin(),
                           [values](std::byte code) { return (*values)[uint8_t(code)]; });
  } else {
    // Storing as F32 rounds nothing, so the output is right even where it is not finite.
    HWY_DYNAMIC_DISPATCH(convert_kernel)(dtype, in, Dtype::F32, std::as_writable_bytes(out));
  }
}

bool narrow(std::span<const float> in, Dtype dtype, Bytes out) {
  return convert(Dtype::F32, std::as_bytes(in), dtype, out);
}

bool convert(Dtype from, ConstBytes in, Dtype to, Bytes out) {
  return HWY_DYNAMIC_DISPATCH(convert_kernel)(from, in, to, out);
}

bool all_finite(Dtype dtype, ConstBytes in) {
  if (is_plain_float(dtype)) return std::isfinite(largest_magnitude(dtype, in));
  if (dtype == Dtype::C64) return all_finite(Dtype::F32, in);
  if (const Float8Values* values = float8_values(dtype)) {
    return std::ranges::all_of(
        in, [values](std::byte code) { return std::isfinite((*values)[uint8_t(code)]); });
  }
  if (dtype == Dtype::F64) {
    for (double value = 0; in.size() >= sizeof value; in = in.subspan(sizeof value)) {
      std::memcpy(&value, in.data(), sizeof value);
      if (!std::isfinite(value)) return false;
    }
  }
  return true;
}

float largest_magnitude(Dtype dtype, ConstBytes in) {
  return HWY_DYNAMIC_DISPATCH(largest_magnitude_kernel)(dtype, in);
}

bool add_constant(Dtype dtype, ConstBytes in, float value, Bytes out) {
  return HWY_DYNAMIC_DISPATCH(linear_kernel)(dtype, in, 1, value, out);
}

bool multiply_constant(Dtype dtype, ConstBytes in, float value, Bytes out) {
  return HWY_DYNAMIC_DISPATCH(linear_kernel)(dtype, in, value, -0.0F, out);
}

bool weighted_sum(std::span<const WeightedTerm> terms, Dtype dtype, Bytes out) {
  return HWY_DYNAMIC_DISPATCH(weighted_sum_kernel)(terms, dtype, out);
}

}  // namespace graftfs
#endif
