#include "codec/encode.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "codec/arithmetic.h"
#include "tests/codec/targets.h"

namespace graftfs {
namespace {

struct EncodedForm {
  Encoding encoding;
  bool has_zeros;
  double worst_error;  // Against the largest magnitude.
};

TEST(Encode, DecodingComesWithinHalfAStepAndEveryTargetAgrees) {
  using enum CodeKind;
  using enum Dtype;
  constexpr size_t kColumns = 4096 + 104, kRows = 2;
  std::mt19937 random(20270102);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  std::vector<float> values(kRows * kColumns);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  std::fill_n(values.begin(), 128, 0);

  for (const EncodedForm& form : std::vector<EncodedForm>{
           {{Offset, 2, 32, F16, F32}, true, 0.5},
           {{Offset, 3, 128, F32, F32}, false, 1.0 / 7},
           {{Offset, 4, 50, BF16, F32}, true, 1.0 / 14},
           {{Signed, 8, kColumns, F32, F32}, false, 1.0 / 255},
           {{E4M3, 8, 128, F32, F32}, false, 1.0 / 28},
           {{E4M3, 8, 32, F8_E8M0, F32}, false, 1.0 / 16},
           {{E2M1, 4, 32, F8_E8M0, F32}, false, 1.0 / 4},
           {{E2M1, 4, 16, F8_E4M3, F32, GlobalScale::Divides}, false, 1.0 / 5},
       }) {
    const Encoding& encoding = form.encoding;
    SCOPED_TRACE(testing::Message() << encoding.bits << " bits, groups of " << encoding.group_size);
    const size_t groups = ceil_div(kColumns, encoding.group_size);
    std::vector<float> first;
    on_every_target([&] {
      std::vector<std::byte> codes(values.size() * encoding.bits / 8);
      std::vector<std::byte> scales(groups * dtype_width(encoding.scale_dtype));
      std::vector<int8_t> zeros(form.has_zeros ? groups : 0);
      ASSERT_EQ(encode(encoding,
                       {kColumns, values, {}, encoding.bits, 2688, false, codes, scales, zeros}),
                Encoded::Done);
      std::vector<std::byte> offsets(form.has_zeros ? scales.size() : 0);
      if (form.has_zeros) {
        ASSERT_TRUE(
            narrow(std::vector<float>(zeros.begin(), zeros.end()), encoding.scale_dtype, offsets));
      }
      std::vector<float> decoded(values.size());
      ASSERT_TRUE(decode(encoding, {kColumns, codes, scales, offsets, 2688}, F32,
                         std::as_writable_bytes(std::span(decoded))));
      for (size_t i = 0; i < values.size(); ++i)
        ASSERT_NEAR(decoded[i], values[i], form.worst_error * 1.001) << i;
      if (first.empty()) first = decoded;
      EXPECT_EQ(decoded, first);
    });
  }
}

TEST(Encode, ASmallMoveSurvivesOnTheOldGridAndEveryTargetAgrees) {
  constexpr size_t kColumns = 40'001;
  const float scale = -0.5F, move = 0.05F;
  std::vector<float> values(kColumns);
  for (size_t i = 0; i < kColumns; ++i) values[i] = (static_cast<float>(i % 9) - 4 + move) * scale;
  std::vector<int8_t> first;
  on_every_target([&] {
    std::vector<int8_t> codes(kColumns);
    float kept = 0;
    EncodeBand band{.columns = kColumns, .values = values, .value_bits = 8};
    band.codes = std::as_writable_bytes(std::span(codes));
    band.scales = std::as_writable_bytes(std::span(&kept, 1));
    band.old_scales = std::as_bytes(std::span(&scale, 1));
    ASSERT_EQ(encode({CodeKind::Signed, 8, kColumns, Dtype::F32, Dtype::F32}, band), Encoded::Done);
    EXPECT_EQ(kept, scale);
    int moved = 0;
    for (size_t i = 0; i < kColumns; ++i) moved += codes[i] - (static_cast<int>(i % 9) - 4);
    EXPECT_NEAR(moved, move * kColumns, 150);
    if (first.empty()) first = codes;
    EXPECT_EQ(codes, first);
  });
}

TEST(Encode, RefusesWhatItCannotHold) {
  const Encoding nvfp4{CodeKind::E2M1, 4, 16, Dtype::F8_E4M3, Dtype::F32, GlobalScale::Multiplies};
  const auto result_for = [&](float value) {
    const std::vector<float> values(16, value);
    std::vector<std::byte> codes(8), scales(1);
    return encode(nvfp4, {16, values, {}, 4, 1, false, codes, scales, {}});
  };
  on_every_target([&] {
    EXPECT_EQ(result_for(7 * 447), Encoded::Done);
    EXPECT_EQ(result_for(7 * 449), Encoded::OverGlobalScale);
    EXPECT_EQ(result_for(NAN), Encoded::NotFinite);
  });
}

}  // namespace
}  // namespace graftfs
