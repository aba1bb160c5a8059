#include <algorithm>
#include <memory>

#include "codec/merge.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels/offsets.cpp"
#include <hwy/foreach_target.h>

#include "codec/kernels/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {
namespace {

// The offsets of `count` elements of a model, from `first` on.
template <Dtype T>
void load_offsets(const Operands& operands, size_t model, size_t first, size_t count, float* tile) {
  const std::byte* values = operands.models[model].data() + first * kWidth<T>;
  const std::byte* base =
      operands.base.empty() ? nullptr : operands.base.data() + first * kWidth<T>;
  for_each_vector(count, [&](size_t i, size_t lanes) GRAFTFS_INLINE {
    const Floats value = load<T>(values + i * kWidth<T>, lanes);
    store_aligned(base != nullptr ? value - load<T>(base + i * kWidth<T>, lanes) : value, tile + i);
  });
}

void inner_products_kernel(const Operands& operands, std::span<double> sums) {
  const size_t models = operands.models.size(), total = operands.count();
  const auto tiles = std::make_unique_for_overwrite<Tile[]>(models);
  for (size_t first = 0; first < total; first += kTileElements) {
    const size_t count = std::min(kTileElements, total - first);
    const size_t padded = round_up(count, kColumns);
    for (size_t model = 0; model < models; ++model) {
      float* tile = tiles[model].data();
      with_plain_float(operands.dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
        load_offsets<T>(operands, model, first, count, tile);
      });
      std::fill(tile + count, tile + padded, 0);
      for (size_t other = 0; other <= model; ++other) {
        sums[other * models + model] += sum_by_columns(padded, [&](size_t i) GRAFTFS_INLINE {
          return load_aligned(tile + i) * load_aligned(tiles[other].data() + i);
        });
      }
    }
  }
}

template <Dtype T, bool kHasBase>
bool add_offsets_as(const Operands operands, std::span<const float> factors, Bytes out) {
  // The first two stay in registers, since most merges have no more.
  const std::byte *first = operands.models[0].data(),
                  *second = operands.models[factors.size() > 1].data();
  const Floats first_factor = floats(factors[0]),
               second_factor = floats(factors[factors.size() > 1]);
  Peak peak;
  for_each_vector(operands.count(), [&](size_t i, size_t lanes) GRAFTFS_INLINE {
    const size_t place = i * kWidth<T>;
    const Floats base = kHasBase ? load<T>(operands.base.data() + place, lanes) : floats(0);
    const auto offset = [&](const std::byte* model) GRAFTFS_INLINE {
      return kHasBase ? load<T>(model + place, lanes) - base : load<T>(model + place, lanes);
    };
    Floats sum = first_factor * offset(first);
    if (factors.size() > 1) sum = sum + second_factor * offset(second);
    for (size_t model = 2; model < factors.size(); ++model)
      sum = sum + floats(factors[model]) * offset(operands.models[model].data());
    if constexpr (kHasBase) sum = sum + base;
    peak.add(sum);
    store<T>(sum, out.data() + place, lanes);
  });
  return peak.fits<T>();
}

bool add_offsets_kernel(const Operands& operands, std::span<const float> factors, Bytes out) {
  return with_plain_float(operands.dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    return operands.base.empty() ? add_offsets_as<T, false>(operands, factors, out)
                                 : add_offsets_as<T, true>(operands, factors, out);
  });
}

bool swap_near_kernel(const Operands& operands, float t, Bytes out) {
  return with_plain_float(operands.dtype, [&]<Dtype T>(DtypeTag<T>) HWY_ATTR {
    Peak peak;
    for_each_vector(operands.count(), [&](size_t i, size_t lanes) GRAFTFS_INLINE {
      const Floats base = load<T>(operands.base.data() + i * kWidth<T>, lanes);
      const Floats model = load<T>(operands.models[0].data() + i * kWidth<T>, lanes);
      const Floats distance = hn::Max(magnitude_of(model - base), floats(1e-6F));
      const Floats share = hn::Min(floats(t > 0 ? t : 0) / distance, floats(1));
      const Floats result = share * model + (floats(1) - share) * base;
      peak.add(result);
      store<T>(result, out.data() + i * kWidth<T>, lanes);
    });
    return peak.fits<T>();
  });
}

}  // namespace
}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graftfs {

HWY_EXPORT(inner_products_kernel);
HWY_EXPORT(add_offsets_kernel);
HWY_EXPORT(swap_near_kernel);

void add_inner_products(const Operands& operands, std::span<double> sums) {
  HWY_ASSERT(sums.size() == operands.models.size() * operands.models.size());
  HWY_DYNAMIC_DISPATCH(inner_products_kernel)(operands, sums);
}

bool add_offsets(const Operands& operands, std::span<const float> factors, Bytes out) {
  HWY_ASSERT(factors.size() == operands.models.size() && out.size() == operands.models[0].size());
  return HWY_DYNAMIC_DISPATCH(add_offsets_kernel)(operands, factors, out);
}

bool swap_near(const Operands& operands, float t, Bytes out) {
  HWY_ASSERT(out.size() == operands.base.size() && out.size() == operands.models[0].size());
  return HWY_DYNAMIC_DISPATCH(swap_near_kernel)(operands, t, out);
}

}  // namespace graftfs
#endif
