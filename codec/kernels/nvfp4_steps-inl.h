// NVFP4 from BF16 without a division. A tensor has only 126 scales, so this finds for each the
// magnitudes at which the code steps up, and compares the bits of a value with theirs.

#if defined(GRAFTFS_KERNELS_NVFP4_STEPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFTFS_KERNELS_NVFP4_STEPS_INL_H
#undef GRAFTFS_KERNELS_NVFP4_STEPS_INL_H
#else
#define GRAFTFS_KERNELS_NVFP4_STEPS_INL_H
#endif

#include "codec/kernels/groups-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graftfs::HWY_NAMESPACE {

class Nvfp4Steps {
 public:
  // Within this range, every step is a normal number and no quotient underflows to zero.
  static bool suits(float global_scale) {
    return global_scale >= 0x1p-7F && global_scale <= 0x1p100F;
  }

  explicit Nvfp4Steps(float global_scale) {
    constexpr float kMidpoints[] = {0.25F, 0.75F, 1.25F, 1.75F};
    for (uint32_t scale = 0; scale < kScales; scale += kLanes) {
      const Floats divisor = e4m3_value(hn::Iota(WordTag(), scale)) / floats(global_scale);
      for (uint32_t code = 0; code < 4; ++code) {
        // The last magnitude that has `code` is this one, or the one before it.
        const Floats near = round_to<Dtype::BF16>(floats(kMidpoints[code]) * divisor);
        const auto is_past = (e2m1_code(near / divisor) & words(0xFF)) > words(code);
        Words last = hn::ShiftRight<16>(bits_of(near)) - hn::IfThenElseZero(is_past, words(1));
        // The count in `encode` is then 1 from the next magnitude on.
        if (code >= 2) last = last - words(kBinade - 1);
        hn::Store(last | hn::ShiftLeft<16>(last), WordTag(), &steps_[code][scale]);
      }
    }
  }

  HWY_INLINE void encode(const std::byte* group, std::byte scale, std::byte* codes) const {
    const hn::CappedTag<int16_t, kSmallestGroup> tag;
    const hn::RebindToUnsigned<decltype(tag)> unsigned_tag;
    const hn::Rebind<uint8_t, decltype(tag)> byte_tag;
    const auto step = [&](size_t code) GRAFTFS_INLINE {
      const hn::CappedTag<uint32_t, kSmallestGroup / 2> pair_tag;
      return hn::BitCast(tag, hn::Set(pair_tag, steps_[code][static_cast<size_t>(scale)]));
    };
    for (size_t i = 0; i < kSmallestGroup; i += hn::Lanes(tag)) {
      const auto x = hn::LoadU(tag, reinterpret_cast<const int16_t*>(group) + i);
      const auto size = x & hn::Set(tag, 0x7FFF);
      // The steps at 1.25 and 1.75 recur at each doubling, which adds kBinade to the bits.
      const auto doublings = [&](size_t code) GRAFTFS_INLINE {
        const auto past = hn::SaturatedSub(hn::BitCast(unsigned_tag, size),
                                           hn::BitCast(unsigned_tag, step(code)));
        return hn::BitCast(tag, hn::ShiftRight<7>(past));
      };
      const auto code = hn::Min(doublings(2) + doublings(3), hn::Set(tag, 5)) -
                        hn::VecFromMask(tag, size > step(0)) - hn::VecFromMask(tag, size > step(1));
      const auto is_negative = (x ^ hn::Set(tag, INT16_MIN)) > hn::Zero(tag);  // -0 is not.
      const auto sign = hn::IfThenElseZero(is_negative, hn::Set(tag, 8));
      hn::StoreU(hn::DemoteTo(byte_tag, code | sign), byte_tag,
                 reinterpret_cast<uint8_t*>(codes) + i);
    }
  }

 private:
  static constexpr uint32_t kScales = 128, kBinade = 128;

  // Each is in both halves of its word, since a word is the cheapest to broadcast.
  HWY_ALIGN uint32_t steps_[4][kScales];
};

}  // namespace graftfs::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
