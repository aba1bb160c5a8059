#include "codec/decode.h"

#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "codec/bitsandbytes.h"
#include "tests/codec/numbers.h"
#include "tests/codec/targets.h"

namespace graftfs::numbers {
namespace {

struct DecodeCase {
  Encoding encoding;
  uint64_t rows, columns;
  bool offsets = false;
  bool shared_scales = false;
  bool scattered = false;
};

constexpr std::array<float, 16> kTable{0,       0.01F,  0.7F,  1,  0.3F,  0.5F,  0.2F,  0.25F,
                                       -0.002F, -0.01F, -0.6F, -1, -0.3F, -0.5F, -0.1F, -0.25F};

// The stream of a table's codes has the high nibble first, and may end in half a byte.
Blob high_first(const std::vector<uint64_t>& codes) {
  Blob bytes(ceil_div(codes.size(), 2));
  for (size_t i = 0; i < codes.size(); ++i)
    bytes[i / 2] |= static_cast<std::byte>(codes[i] << (i % 2 == 0 ? 4 : 0));
  return bytes;
}

float decoded_value(const Encoding& encoding, uint64_t code, float scale, float offset) {
  const auto integer = static_cast<float>(code);
  switch (encoding.kind) {
    case CodeKind::E4M3:
      return static_cast<float>(value_of(kE4m3, code)) * scale;
    case CodeKind::E2M1:
      return static_cast<float>(value_of(kE2m1, code)) * scale;
    case CodeKind::Offset:
      return (integer - static_cast<float>(1 << (encoding.bits - 1)) - offset) * scale;
    case CodeKind::Signed:
      return ((code < 128 ? integer : integer - 256) - offset) * scale;
    case CodeKind::MlxAffine:
      return rounded(encoding.rounding, integer * scale) + offset;
    case CodeKind::Over127:
      return (code < 128 ? integer : integer - 256) * scale * 0.007874015718698502F;
    case CodeKind::Table:
      return kTable.at(code) * scale;
  }
  return kNan;
}

// Random scales, and their bytes.
std::pair<Values, Blob> seeded_scales(Dtype dtype, size_t count, std::mt19937& random) {
  Values scales(count);
  std::vector<uint64_t> codes(count);
  for (size_t i = 0; i < count; ++i) {
    if (dtype == Dtype::F8_E4M3) {
      codes[i] = random() % 127;
      scales[i] = static_cast<float>(value_of(kE4m3, codes[i]));
    } else if (dtype == Dtype::F8_E8M0) {
      codes[i] = i % 5 == 0 ? 0 : 100 + random() % 34;
      scales[i] = std::ldexp(1.0F, static_cast<int>(codes[i]) - 127);
    } else {
      const float fraction = std::uniform_real_distribution<float>(-1, 1)(random);
      scales[i] = rounded(dtype, std::ldexp(fraction, -static_cast<int>(random() % 24)));
    }
  }
  return {scales, is_plain_float(dtype) ? stored(dtype, scales) : packed(codes, 8)};
}

void expect_decoded(const DecodeCase& test) {
  const Encoding& encoding = test.encoding;
  SCOPED_TRACE(fmt::format("{} bits, {} columns in groups of {}, {} scales", encoding.bits,
                           test.columns, encoding.group_size, dtype_name(encoding.scale_dtype)));
  constexpr float kGlobal = 3.7F;
  std::mt19937 random(3);
  const uint64_t row_groups = ceil_div(test.columns, encoding.group_size);
  const auto [scales, scale_bytes] = seeded_scales(
      encoding.scale_dtype, row_groups * (test.shared_scales ? 1 : test.rows), random);
  Values offsets(test.offsets ? scales.size() : 0);
  for (float& offset : offsets) offset = static_cast<float>(random() % 16) - 8;

  std::vector<uint32_t> group_of(test.columns);
  for (size_t i = 0; i < test.columns; ++i)
    group_of[i] = static_cast<uint32_t>(i / encoding.group_size);
  if (test.scattered) std::ranges::shuffle(group_of, random);

  std::vector<uint64_t> codes(test.rows * test.columns);
  Values values(codes.size());
  for (size_t i = 0; i < codes.size(); ++i) {
    codes[i] = random() % (1U << encoding.bits);
    if (encoding.kind == CodeKind::E4M3 && codes[i] % 128 == 127) --codes[i];
    const size_t row = test.shared_scales ? 0 : i / test.columns;
    const size_t group = row * row_groups + group_of[i % test.columns];
    float scale = scales[group];
    if (encoding.global == GlobalScale::Divides) scale /= kGlobal;
    if (encoding.global == GlobalScale::Multiplies) scale *= kGlobal;
    const float offset = test.offsets ? offsets[group] : 0;
    values[i] = rounded(encoding.rounding, decoded_value(encoding, codes[i], scale, offset));
  }

  OddBuffer code_buffer(encoding.kind == CodeKind::Table ? high_first(codes)
                                                         : packed(codes, encoding.bits)),
      scale_buffer(scale_bytes);
  OddBuffer offset_buffer(stored(encoding.scale_dtype, offsets));
  DecodeRun run{
      test.columns, code_buffer.bytes(), scale_buffer.bytes(), offset_buffer.bytes(), kGlobal,
      kTable};
  if (test.scattered) run.group_of = group_of;
  for (const Dtype dtype : kPlainFloats) {
    const Blob expected = stored(dtype, values);
    on_every_target([&] {
      OddBuffer out(expected.size());
      EXPECT_TRUE(decode(encoding, run, dtype, out.bytes()));
      EXPECT_TRUE(out.holds(expected)) << "to " << dtype_name(dtype);
    });
  }
}

TEST(Decode, MlxAffineAtEveryWidth) {
  for (const Dtype dtype : kPlainFloats)
    for (const unsigned bits : {2, 3, 4, 5, 6, 8})
      expect_decoded({{CodeKind::MlxAffine, bits, 32, dtype, dtype}, 45, 96, true});
}

TEST(Decode, IntegersWithAndWithoutZeroPoints) {
  for (const Dtype dtype : kPlainFloats) {
    for (const bool offsets : {false, true}) {
      for (const unsigned bits : {1, 4, 7, 8})
        expect_decoded({{CodeKind::Offset, bits, 128, dtype, dtype}, 2, 4296, offsets});
      expect_decoded({{CodeKind::Signed, 8, 37, dtype, dtype}, 130, 37, offsets});
    }
  }
}

TEST(Decode, Fp8ByRowGroupAndBlock) {
  for (const Dtype scales : {Dtype::BF16, Dtype::F32, Dtype::F8_E8M0}) {
    for (const Dtype rounding : kPlainFloats) {
      expect_decoded({{CodeKind::E4M3, 8, 4099, scales, rounding}, 2, 4099});
      expect_decoded({{CodeKind::E4M3, 8, 1, scales, rounding}, 1, 4099});
      expect_decoded({{CodeKind::E4M3, 8, 128, scales, rounding}, 5, 261, false, true});
      expect_decoded({{CodeKind::E4M3, 8, 128, scales, rounding}, 5, 256, false, true});
      expect_decoded({{CodeKind::E4M3, 8, 1000000, scales, rounding}, 5, 3, false, true});
    }
  }
}

TEST(Decode, Fp4WithEachKindOfScale) {
  for (const Dtype rounding : kPlainFloats) {
    expect_decoded({{CodeKind::E2M1, 4, 32, Dtype::F8_E8M0, rounding}, 45, 96});
    for (const auto global : {GlobalScale::None, GlobalScale::Divides, GlobalScale::Multiplies}) {
      expect_decoded({{CodeKind::E2M1, 4, 16, Dtype::F8_E4M3, rounding, global}, 91, 48});
      expect_decoded({{CodeKind::E2M1, 4, 16, Dtype::F8_E4M3, rounding, global}, 3, 22});
    }
  }
}

TEST(Decode, GroupsOutOfOrder) {
  for (const Dtype dtype : kPlainFloats)
    for (const bool offsets : {false, true})
      for (const unsigned bits : {2, 3, 4, 8})
        expect_decoded(
            {{CodeKind::Offset, bits, 128, dtype, dtype}, 2, 4296, offsets, false, true});
  expect_decoded({{CodeKind::E2M1, 4, 16, Dtype::F8_E4M3, Dtype::BF16, GlobalScale::Divides},
                  3,
                  38,
                  false,
                  false,
                  true});
}

TEST(Decode, TheKindsOfBitsandbytes) {
  for (const Dtype rounding : kPlainFloats) {
    for (const uint64_t count : {1, 64, 8333})
      expect_decoded({{CodeKind::Table, 4, 64, Dtype::F32, rounding}, 1, count});
    expect_decoded({{CodeKind::Over127, 8, 37, Dtype::F32, rounding}, 130, 37});
  }
}

TEST(Decode, TransposesTheNibblesOfAwqBothWays) {
  constexpr uint64_t kRows = 16, kRunWords = 37, kColumns = 8 * kRunWords;
  constexpr std::array<uint64_t, 8> kNibbleOfRow{0, 4, 1, 5, 2, 6, 3, 7};
  std::mt19937 random(5);
  std::vector<uint64_t> in_rows(kRows * kColumns), in_words(in_rows.size());
  for (size_t i = 0; i < in_rows.size(); ++i) {
    const uint64_t row = i / kColumns, column = i % kColumns;
    const uint64_t word = (row / 8 * 8 + column % 8) * kRunWords + column / 8;
    in_words[word * 8 + kNibbleOfRow.at(row % 8)] = in_rows[i] = random() % 16;
  }
  const Blob rows = packed(in_rows, 4), words = packed(in_words, 4);
  on_every_target([&] {
    OddBuffer out(rows.size());
    transpose_nibbles(words, kRunWords, Towards::Rows, out.bytes());
    EXPECT_TRUE(out.holds(rows));
    transpose_nibbles(rows, kRunWords, Towards::Awq, out.bytes());
    EXPECT_TRUE(out.holds(words));
  });
}

// Each block starts with its largest value, so the codes that made the values come back.
TEST(Bitsandbytes, EncodesEachValueAsItsNearestCode) {
  constexpr uint64_t kCount = 64 * 3 + 21, kColumns = 71;
  std::mt19937 random(7);
  const Values magnitudes{0.5F, 3, 0.02F, 7};
  std::vector<uint64_t> nibbles(kCount), bytes(kCount);
  Values by_table(kCount), by_rows(kCount);
  for (size_t i = 0; i < kCount; ++i) {
    nibbles[i] = i % 64 == 0 ? 11 : random() % 16;
    by_table[i] = (kTable.at(nibbles[i]) + (i % 64 == 0 ? 0 : -0.0004F * kTable.at(nibbles[i]))) *
                  magnitudes[i / 64];
    const int level = i % kColumns == 0 ? -127 : static_cast<int>(random() % 255) - 127;
    bytes[i] = static_cast<uint8_t>(level);
    by_rows[i] = static_cast<float>(level) / 127 * magnitudes[i / kColumns];
  }
  on_every_target([&] {
    OddBuffer codes(ceil_div(kCount, 2)), found(magnitudes.size() * 4);
    EXPECT_TRUE(encode_by_table(by_table, kTable, 64, codes.bytes(), found.bytes()));
    EXPECT_TRUE(codes.holds(high_first(nibbles)) && found.holds(stored(Dtype::F32, magnitudes)));
    OddBuffer levels(kCount), of_rows(3 * 4);
    EXPECT_TRUE(encode_over_127(by_rows, kColumns, levels.bytes(), of_rows.bytes()));
    EXPECT_TRUE(levels.holds(packed(bytes, 8)) &&
                of_rows.holds(stored(Dtype::F32, {0.5F, 3, 0.02F})));
    EXPECT_FALSE(encode_by_table(Values{1, kNan}, kTable, 64, codes.bytes(), found.bytes()));
    EXPECT_FALSE(encode_over_127(Values{1, kInfinity}, 2, levels.bytes(), of_rows.bytes()));
  });
}

// One group of 8-bit codes.
bool decodes(CodeKind kind, const Blob& codes, float scale, Dtype rounding, Dtype dtype,
             float offset = 0) {
  Blob out(codes.size() * dtype_width(dtype));
  return decode({kind, 8, codes.size(), Dtype::F32, rounding},
                {codes.size(), codes, stored(Dtype::F32, {scale}), stored(Dtype::F32, {offset})},
                dtype, out);
}

TEST(Decode, RefusesANanCodeAnywhere) {
  on_every_target([] {
    for (size_t at = 0; at < 70; ++at) {
      Blob codes(70, std::byte{0xFE});
      EXPECT_TRUE(decodes(CodeKind::E4M3, codes, 1, Dtype::BF16, Dtype::BF16));
      codes[at] = std::byte(at % 2 == 0 ? 0x7F : 0xFF);
      EXPECT_FALSE(decodes(CodeKind::E4M3, codes, 1, Dtype::BF16, Dtype::BF16));
    }
  });
}

TEST(Decode, RefusesScalesAndOffsetsThatAreNotFinite) {
  on_every_target([] {
    const Blob zeros(16);
    for (const Dtype dtype : kPlainFloats) {
      for (const float bad : {kNan, kInfinity}) {
        EXPECT_FALSE(decodes(CodeKind::E4M3, zeros, bad, dtype, dtype));
        EXPECT_FALSE(decodes(CodeKind::MlxAffine, zeros, 1, dtype, dtype, bad));
      }
    }
    Blob out(64);
    EXPECT_FALSE(decode({CodeKind::E2M1, 4, 32, Dtype::F8_E8M0, Dtype::BF16},
                        {32, zeros, packed({255}, 8)}, Dtype::BF16, out));
    EXPECT_FALSE(decode({CodeKind::E2M1, 4, 32, Dtype::F8_E4M3, Dtype::BF16, GlobalScale::Divides},
                        {32, zeros, packed({1}, 8), {}, 0}, Dtype::BF16, out));
  });
}

TEST(Decode, RefusesOnlyValuesThatDoOverflow) {
  on_every_target([] {
    const Blob ones(19, std::byte{1}), twos(19, std::byte{2});
    for (const Dtype rounding : kPlainFloats) {
      for (const Dtype dtype : {rounding, Dtype::F16}) {
        const float scale = std::ldexp(1.0F, format_of(dtype).bias);
        for (const CodeKind kind : {CodeKind::Signed, CodeKind::MlxAffine}) {
          EXPECT_TRUE(decodes(kind, ones, scale, rounding, dtype));
          EXPECT_FALSE(decodes(kind, twos, scale, rounding, dtype));
        }
      }
    }
  });
}

}  // namespace
}  // namespace graftfs::numbers
