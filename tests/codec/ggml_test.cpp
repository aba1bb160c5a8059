#include "codec/ggml.h"

#include <functional>
#include <random>

#include "codec/arithmetic.h"
#include "tests/codec/numbers.h"
#include "tests/codec/targets.h"
#include "tests/libggml.h"

namespace graftfs {
namespace {

using numbers::Blob;
using numbers::Values;

constexpr std::array kEncodedTypes{Dtype::Q8_0,  Dtype::Q4_0, Dtype::Q4_1,   Dtype::Q5_0,
                                   Dtype::Q5_1,  Dtype::Q2_K, Dtype::Q3_K,   Dtype::Q4_K,
                                   Dtype::Q5_K,  Dtype::Q6_K, Dtype::IQ4_NL, Dtype::IQ4_XS,
                                   Dtype::MXFP4, Dtype::NVFP4};

// Blocks of every kind that has a branch of its own, in a number that leaves the last tile short.
// Values for which ggml gives FP4 wrong scales are left out.
Values awkward_weights(Dtype dtype) {
  std::mt19937 random(16);
  const auto normal = [&] { return std::normal_distribution<float>()(random); };
  const auto whole = [&](int most) { return static_cast<float>(random() % (most + 1)); };
  const std::function<float(size_t)> kinds[] = {
      [&](size_t) { return 0.02F * normal(); },
      [&](size_t) { return std::pow(normal(), 5.0F); },
      [&](size_t) { return 3 + 0.1F * normal(); },
      [&](size_t) { return -3 + 1e-6F * normal(); },
      [&](size_t) { return whole(6) - 3; },
      [&](size_t i) { return i % 32 == 0 ? 127 : whole(200) / 2 - 50; },
      [&](size_t) { return whole(40) == 0 ? normal() : 0; },
      [&](size_t) { return whole(1) == 0 ? 0.0F : -0.0F; },
      [&](size_t i) { return static_cast<float>(i / 32 % 5) - 2; },
      [&](size_t i) { return normal() * (i / 32 % 3 == 0 ? 1 : 1e-4F); },
      [&](size_t i) { return i / 16 % 2 == 0 ? normal() : 0; },
      [&](size_t i) { return std::ldexp(normal(), -static_cast<int>(i / 32 % 150)); },
      [&](size_t i) { return std::ldexp(normal(), -static_cast<int>(i / 256 % 25) * 6); },
      [&](size_t) { return 4e-15F * normal(); },
      [&](size_t i) {
        return std::ldexp(1 - whole(40) * 0x1p-24F, -static_cast<int>(i / 32 % 20)) *
               (i % 32 == 5 ? 1.0F : 0.1F);
      },
      [&](size_t) { return 1e-38F * normal(); },
      [&](size_t) { return 3000 * normal(); }};
  Values values;
  for (const auto& kind : kinds)
    for (size_t i = 0; i < 25 * 256; ++i) values.push_back(kind(i));
  for (float& value : values) {
    if (dtype == Dtype::MXFP4 && std::abs(value) < 0x1p-124F) value = 0;
    if (dtype == Dtype::NVFP4) value = std::clamp(value, -1480.0F, 1480.0F);
  }
  return values;
}

// Importances of several kinds, which change every 256 columns.
Values awkward_importances(size_t columns) {
  std::mt19937 random(34);
  const auto spread = [&](float deviation) {
    return std::lognormal_distribution<float>(0, deviation)(random);
  };
  const std::function<float(size_t)> kinds[] = {
      [&](size_t) { return spread(1); },
      [&](size_t i) { return i / 32 % 3 == 0 || random() % 4 == 0 ? 0 : spread(1); },
      [&](size_t) { return spread(4); },
      [&](size_t) { return 1.0F; },
      [&](size_t) { return 1e-30F * spread(5); },
      [&](size_t) { return 1e16F * spread(1); },
      [&](size_t) { return 0.0F; },
      [&](size_t) { return random() % 16 == 0 ? spread(1) : 0; }};
  Values importances;
  for (size_t i = 0; i < columns; ++i) importances.push_back(kinds[i / 256 % std::size(kinds)](i));
  return importances;
}

std::optional<Blob> encoded(Dtype from, ConstBytes in, Dtype to, const Values& importances = {}) {
  Blob out(byte_size(to, {in.size() / dtype_width(from)}));
  return encode_blocks(from, in, to, out, importances) ? std::optional(out) : std::nullopt;
}

std::optional<Blob> decoded(Dtype from, ConstBytes in, Dtype to, float factor = 1) {
  Blob out(byte_size(to, {in.size() / dtype_width(from) * dtype_block(from)}));
  return decode_blocks(from, in, to, out, factor) ? std::optional(out) : std::nullopt;
}

// Any bytes whose scales are finite, in a number that leaves the last tile short.
Blob random_blocks(Dtype dtype) {
  std::mt19937 random(33);
  Blob blocks, block(dtype_width(dtype));
  while (blocks.size() < byte_size(dtype, {67 * 256})) {
    for (std::byte& byte : block) byte = static_cast<std::byte>(random());
    if (dtype == Dtype::MXFP4) block[0] = static_cast<std::byte>(random() % 150);
    if (!find_bad_scale(dtype, 0, block)) blocks.insert(blocks.end(), block.begin(), block.end());
  }
  return blocks;
}

size_t first_other_block(Dtype dtype, const Blob& actual, const Blob& expected) {
  return (std::ranges::mismatch(actual, expected).in1 - actual.begin()) / dtype_width(dtype);
}

class AgainstLibggml : public testing::Test {
 protected:
  void SetUp() override {
    if (!ggml.is_there() && std::getenv("CI") == nullptr) GTEST_SKIP() << ::dlerror();
    ASSERT_TRUE(ggml.is_there()) << ::dlerror();
  }

  Libggml ggml;
};

TEST_F(AgainstLibggml, EveryTargetEncodesTheSameBytes) {
  for (const Dtype to : kEncodedTypes) {
    const Values drawn = awkward_weights(to);
    for (const Dtype from : numbers::kPlainFloats) {
      // All types read their input alike, and the searches of IQ4 take long.
      if (from != Dtype::F32 && (to == Dtype::IQ4_NL || to == Dtype::IQ4_XS)) continue;
      Blob in(drawn.size() * dtype_width(from));
      Values exact(drawn.size());
      ASSERT_TRUE(narrow(drawn, from, in));
      widen(from, in, exact);
      const Blob expected = ggml.quantize(to, exact);
      on_every_target([&] {
        EXPECT_EQ(first_other_block(to, encoded(from, in, to).value(), expected),
                  exact.size() / dtype_block(to))
            << dtype_name(from) << " to " << dtype_name(to);
      });
    }
  }
}

TEST_F(AgainstLibggml, EveryTargetEncodesTheSameBytesWithImportances) {
  for (const Dtype to : kEncodedTypes) {
    if (!blocks_use_importances(to)) continue;
    for (const auto& [from, columns] :
         {std::pair{Dtype::F32, 2048}, {Dtype::BF16, 576}, {Dtype::F16, 32}, {Dtype::BF16, 768}}) {
      if (columns % dtype_block(to) != 0) continue;
      Values exact = awkward_weights(to);
      exact.resize(exact.size() / columns * columns);
      Blob in(exact.size() * dtype_width(from));
      ASSERT_TRUE(narrow(exact, from, in));
      widen(from, in, exact);
      const Values importances = awkward_importances(columns);
      const Blob expected = ggml.quantize(to, exact, importances);
      on_every_target([&, from = from, columns = columns] {
        EXPECT_EQ(
            first_other_block(to, encoded(from, in, to, importances).value_or(Blob(1)), expected),
            exact.size() / dtype_block(to))
            << dtype_name(from) << " to " << dtype_name(to) << " in rows of " << columns;
      });
    }
  }
}

TEST_F(AgainstLibggml, EveryTargetDecodesTheSameBits) {
  for (const auto& [number, from] : kGgmlTypes) {
    if (number > kLastTypeOfLibggml || !is_block_type(from) || !can_decode_blocks(from)) continue;
    const Blob blocks = random_blocks(from);
    Values values(blocks.size() / dtype_width(from) * dtype_block(from));
    ggml.dequantize(from, blocks, values);
    for (const Dtype to : numbers::kPlainFloats) {
      // The factor lets F16 hold the largest.
      const float factor = to == Dtype::F16 ? 1e-6F : 1;
      Values scaled = values;
      for (float& value : scaled) value *= factor;
      Blob expected(byte_size(to, {values.size()}));
      ASSERT_TRUE(narrow(scaled, to, expected)) << dtype_name(from);
      on_every_target([&, dtype = from] {
        EXPECT_TRUE(decoded(dtype, blocks, to, factor) == expected)
            << dtype_name(dtype) << " to " << dtype_name(to);
      });
    }
  }
}

TEST_F(AgainstLibggml, EveryTypeHasTheSameSize) {
  for (const auto& [number, dtype] : kGgmlTypes) {
    if (number > kLastTypeOfLibggml) continue;
    EXPECT_STRCASEEQ(dtype_name(dtype).data(),
                     ggml.find<const char*(uint32_t)>("ggml_type_name")(number));
    EXPECT_EQ(dtype_block(dtype), ggml.find<int64_t(uint32_t)>("ggml_blck_size")(number));
    EXPECT_EQ(dtype_width(dtype), ggml.find<size_t(uint32_t)>("ggml_type_size")(number));
  }
}

TEST_F(AgainstLibggml, FindsTheScalesThatGgmlChecks) {
  const auto is_valid = ggml.find<bool(uint32_t, const void*, size_t)>("ggml_validate_row_data");
  testing::internal::CaptureStderr();
  for (const auto& [number, dtype] : kGgmlTypes) {
    if (number > kLastTypeOfLibggml) continue;
    for (size_t place = 0; is_block_type(dtype) && place < dtype_width(dtype); ++place) {
      Blob block(dtype_width(dtype));
      block[place] = std::byte{0x7C};
      if (find_bad_scale(dtype, 0, block)) {
        EXPECT_FALSE(is_valid(number, block.data(), block.size())) << dtype_name(dtype) << place;
      } else if (can_decode_blocks(dtype)) {
        EXPECT_TRUE(is_valid(number, block.data(), block.size())) << dtype_name(dtype) << place;
      }
    }
  }
  testing::internal::GetCapturedStderr();
}

TEST(GgmlBlocks, EveryTargetAgrees) {
  for (const Dtype to : kEncodedTypes) {
    Values drawn = awkward_weights(to);
    if (to == Dtype::IQ4_NL || to == Dtype::IQ4_XS) drawn.resize(53 * 256);
    const Blob expected = encoded(Dtype::F32, std::as_bytes(std::span(drawn)), to).value();
    on_every_target([&] {
      EXPECT_TRUE(encoded(Dtype::F32, std::as_bytes(std::span(drawn)), to) == expected)
          << dtype_name(to);
    });
  }
}

TEST(GgmlBlocks, RefusesWhatNoScaleCanHold) {
  for (const float bad : {numbers::kNan, numbers::kInfinity, -2e9F, 1e30F}) {
    Values values(1280, 0.5F);
    values[1100] = bad;
    for (const Dtype to : kEncodedTypes)
      on_every_target([&] {
        EXPECT_FALSE(encoded(Dtype::F32, std::as_bytes(std::span(values)), to))
            << dtype_name(to) << bad;
      });
  }
}

TEST(GgmlBlocks, RefusesAScaleThatOverflows) {
  for (const Dtype to : kEncodedTypes) {
    Values values(256, 0.5F);
    values[100] = to == Dtype::NVFP4 ? -2800 : -1e9F;
    EXPECT_EQ(encoded(Dtype::F32, std::as_bytes(std::span(values)), to).has_value(),
              to == Dtype::MXFP4)
        << dtype_name(to);
  }
}

TEST(GgmlBlocks, FloatCodesKeepEveryValueThatTheyCanHold) {
  const Float8Values& e4m3 = *float8_values(Dtype::F8_E4M3);
  for (const Dtype to : {Dtype::MXFP4, Dtype::NVFP4, Dtype::F8_E4M3}) {
    Values values;
    for (int code = 0; code < 127; ++code) {
      for (size_t i = 0; i < 64; ++i) {
        const float level = static_cast<float>(kFp4Levels[i % 16]) / 2;
        values.push_back(to == Dtype::MXFP4   ? std::ldexp(level, code - 127)
                         : to == Dtype::NVFP4 ? level * e4m3[code]
                                              : e4m3[code + i % 2 * 128]);
      }
    }
    on_every_target([&] {
      Values again(values.size());
      const Blob blocks = encoded(Dtype::F32, std::as_bytes(std::span(values)), to).value();
      widen(Dtype::F32, decoded(to, blocks, Dtype::F32).value(), again);
      EXPECT_TRUE(again == values) << dtype_name(to);
    });
  }
  const float large = 465;
  EXPECT_FALSE(encoded(Dtype::F32, std::as_bytes(std::span(&large, 1)), Dtype::F8_E4M3));
}

TEST(GgmlBlocks, EveryTargetDecodesAlikeAndRefusesWhatIsNotFinite) {
  for (const auto& entry : kGgmlTypes) {
    const Dtype dtype = entry.second;
    if (!is_block_type(dtype) || !can_decode_blocks(dtype)) continue;
    const Blob blocks = random_blocks(dtype);
    const Blob expected = decoded(dtype, blocks, Dtype::BF16).value();
    Blob bad = blocks;
    std::ranges::fill(std::span(bad).last(dtype_width(dtype)), std::byte{0xFF});
    on_every_target([&] {
      EXPECT_TRUE(decoded(dtype, blocks, Dtype::BF16) == expected) << dtype_name(dtype);
      EXPECT_FALSE(decoded(dtype, bad, Dtype::F32)) << dtype_name(dtype);
      EXPECT_FALSE(decoded(dtype, blocks, Dtype::F16, 1e4F)) << dtype_name(dtype);
      EXPECT_FALSE(decoded(dtype, blocks, Dtype::F32, numbers::kNan)) << dtype_name(dtype);
    });
  }
}

TEST(GgmlBlocks, FindsABadScaleWhereverTheBytesAreCut) {
  Blob blocks(3 * 210);
  blocks[2 * 210 - 1] = std::byte{0xFC};
  for (size_t cut = 0; cut <= blocks.size(); ++cut) {
    const auto early = find_bad_scale(Dtype::Q6_K, 0, std::span(blocks).first(cut));
    const auto late = find_bad_scale(Dtype::Q6_K, cut, std::span(blocks).subspan(cut));
    EXPECT_EQ(cut < 2 * 210 ? late : early, 1);
    EXPECT_EQ(cut < 2 * 210 ? early : late, std::nullopt);
  }
}

}  // namespace
}  // namespace graftfs
