#include <algorithm>
#include <cmath>
#include <vector>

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

template <Dtype T, bool kElects>
bool add_task_vectors_as(ConstBytes base, std::span<const TaskVector> vectors, TaskSum rule,
                         Bytes out) {
  const size_t count = base.size() / kWidth<T>;
  std::vector<TaskVector> terms(vectors.begin(), vectors.end());
  for (TaskVector& term : terms) term.weight = hn::GetLane(round_to<T>(floats(term.weight)));
  Peak peak;
  const std::byte* from = base.data();
  std::byte* to = out.data();
  const auto rounded = [&](Floats values) GRAFTFS_INLINE {
    peak.add(values);
    return round_to<T>(values);
  };
  for_each_vector(count, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
    // The vectors that point each way are summed apart, so that one pass serves the election.
    Floats sum = floats(0), up = sum, down = sum;
    Floats divisor = sum, up_weights = sum, down_weights = sum;
    for (const TaskVector& vector : terms) {
      const Floats weight = floats(vector.weight);
      Floats value = load_aligned(vector.values->data() + i);
      if (vector.rescale != 1) value = rounded(value * floats(vector.rescale));
      value = rounded(value * weight);
      sum = sum + value;
      if constexpr (kElects) {
        const auto is_up = value > floats(0), is_down = value < floats(0);
        up = up + hn::IfThenElseZero(is_up, value);
        down = down + hn::IfThenElseZero(is_down, value);
        up_weights = up_weights + hn::IfThenElseZero(is_up, weight);
        down_weights = down_weights + hn::IfThenElseZero(is_down, weight);
      } else {
        divisor = divisor + weight;
      }
    }
    if constexpr (kElects) {
      const auto is_down = sum < floats(0);
      sum = hn::IfThenElse(is_down, down, up);
      divisor = hn::IfThenElse(is_down, down_weights, up_weights);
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
