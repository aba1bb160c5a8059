#include <algorithm>
#include <cmath>

#include "codec/merge.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/task_vectors.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

bool load_task_vector_kernel(Dtype dtype, ConstBytes base, ConstBytes model, Tile& out) {
  return with_plain_float(dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    const size_t count = base.size() / kWidth<T>;
    const std::byte *from = base.data(), *to = model.data();
    float* values = out.data();
    Peak peak;
    for_each_vector(count, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
      const Floats offset =
          load<T>(to + i * kWidth<T>, lanes) - load<T>(from + i * kWidth<T>, lanes);
      peak.add(offset);
      store_aligned(round_to<T>(offset), values + i);
    });
    std::fill(values + count, values + kTileElements, 0);
    return peak.fits<T>();
  });
}

// The weighted vectors that point each way, summed apart, so that one pass serves the election.
struct SignedSums {
  Tile all, up, down, up_weights, down_weights;
};

HWY_INLINE void add_into(Tile& sums, size_t i, Floats values) {
  store_aligned(load_aligned(&sums[i]) + values, &sums[i]);
}

template <Dtype T, bool kElects>
HWY_INLINE void gather(const TaskVector& vector, size_t count, SignedSums& sums, Peak& peak) {
  const float* values = vector.values->data();
  const bool rescales = vector.rescale != 1;
  const Floats rescale = floats(vector.rescale), weight = round_to<T>(floats(vector.weight));
  for (size_t i = 0; i < count; i += kLanes) {
    Floats value = load_aligned(values + i);
    if (rescales) {
      peak.add(value * rescale);
      value = round_to<T>(value * rescale);
    }
    peak.add(value * weight);
    value = round_to<T>(value * weight);
    add_into(sums.all, i, value);
    if constexpr (kElects) {
      const auto is_up = value > floats(0), is_down = value < floats(0);
      add_into(sums.up, i, hn::IfThenElseZero(is_up, value));
      add_into(sums.down, i, hn::IfThenElseZero(is_down, value));
      add_into(sums.up_weights, i, hn::IfThenElseZero(is_up, weight));
      add_into(sums.down_weights, i, hn::IfThenElseZero(is_down, weight));
    }
  }
}

template <Dtype T, bool kElects>
bool add_task_vectors_as(ConstBytes base, std::span<const TaskVector> vectors, TaskSum rule,
                         Bytes out) {
  const size_t count = base.size() / kWidth<T>;
  Peak peak;
  SignedSums sums;
  std::memset(&sums, 0, kElects ? sizeof sums : sizeof sums.all);
  Floats all_weights = floats(0);
  for (const TaskVector& vector : vectors) {
    gather<T, kElects>(vector, count, sums, peak);
    all_weights = all_weights + round_to<T>(floats(vector.weight));
  }
  const std::byte* from = base.data();
  std::byte* to = out.data();
  const auto rounded = [&](Floats values) GRAFTFS_INLINE {
    peak.add(values);
    return round_to<T>(values);
  };
  for_each_vector(count, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
    Floats sum = load_aligned(&sums.all[i]), divisor = all_weights;
    if constexpr (kElects) {
      const auto is_down = sum < floats(0);
      sum = hn::IfThenElse(is_down, load_aligned(&sums.down[i]), load_aligned(&sums.up[i]));
      divisor = hn::IfThenElse(is_down, load_aligned(&sums.down_weights[i]),
                               load_aligned(&sums.up_weights[i]));
    }
    sum = rounded(sum);
    if (rule.normalizes) {
      divisor = round_to<T>(divisor);
      const auto is_none = kElects ? divisor == floats(0) : magnitude_of(divisor) < floats(1e-8F);
      sum = rounded(sum / hn::IfThenElse(is_none, floats(1), divisor));
    }
    if (rule.lambda != 1) sum = rounded(sum * floats(rule.lambda));
    const Floats result = load<T>(from + i * kWidth<T>, lanes) + sum;
    peak.add(result);
    store<T>(result, to + i * kWidth<T>, lanes);
  });
  return peak.fits<T>();
}

bool add_task_vectors_kernel(Dtype dtype, ConstBytes base, std::span<const TaskVector> vectors,
                             TaskSum rule, Bytes out) {
  return with_plain_float(dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    return rule.elects_sign ? add_task_vectors_as<T, true>(base, vectors, rule, out)
                            : add_task_vectors_as<T, false>(base, vectors, rule, out);
  });
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(load_task_vector_kernel);
HWY_EXPORT(add_task_vectors_kernel);

bool load_task_vector(Dtype dtype, ConstBytes base, ConstBytes model, Tile& out) {
  HWY_ASSERT(base.size() == model.size() && base.size() <= kTileElements * dtype_width(dtype));
  return HWY_DYNAMIC_DISPATCH(load_task_vector_kernel)(dtype, base, model, out);
}

bool add_task_vectors(Dtype dtype, ConstBytes base, std::span<const TaskVector> vectors,
                      TaskSum rule, Bytes out) {
  HWY_ASSERT(base.size() == out.size() && base.size() <= kTileElements * dtype_width(dtype));
  return HWY_DYNAMIC_DISPATCH(add_task_vectors_kernel)(dtype, base, vectors, rule, out);
}

}  // namespace graftfs
#endif
