#include "codec/repack.h"

#include <random>

#include "codec/ggml.h"
#include "tests/codec/numbers.h"
#include "tests/codec/targets.h"

namespace graftfs::numbers {
namespace {

TEST(ShiftCodes, AddsToEachRunAtEveryWidth) {
  constexpr size_t kRun = 48, kRuns = 100;  // A run straddles the end of a tile.
  std::mt19937 random(1);
  for (unsigned bits = 2; bits <= 8; ++bits) {
    for (unsigned new_bits = bits; new_bits <= 8; ++new_bits) {
      std::vector<uint8_t> addends(kRuns);
      for (uint8_t& addend : addends) addend = random() % ((1U << new_bits) - (1U << bits) + 1);
      std::vector<uint64_t> codes(kRun * kRuns), sums(codes.size());
      for (size_t i = 0; i < codes.size(); ++i) {
        codes[i] = random() % (1U << bits);
        sums[i] = codes[i] + addends[i / kRun];
      }
      const Blob in = packed(codes, bits), expected = packed(sums, new_bits);
      on_every_target([&] {
        Blob out(expected.size());
        shift_codes(in, bits, addends, new_bits, out);
        EXPECT_EQ(out, expected) << bits << " to " << new_bits;
      });
    }
  }
}

TEST(SplitBlocks, KeepsTheValuesAndIsUndoneByJoining) {
  constexpr size_t kCount = 17 * 256;
  std::mt19937 random(2);
  Values values(kCount);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  using enum Dtype;
  for (const Dtype type : {Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, MXFP4, NVFP4}) {
    SCOPED_TRACE(dtype_name(type));
    const Encoding encoding = stream_encoding(type).value_or(Encoding{});
    Blob blocks(byte_size(type, {kCount}));
    Values expected(kCount), decoded(kCount);
    ASSERT_TRUE(encode_blocks(F32, stored(F32, values), type, blocks));
    ASSERT_TRUE(decode_blocks(type, blocks, F32, std::as_writable_bytes(std::span(expected))));
    on_every_target([&] {
      Blob codes(kCount * encoding.bits / 8), joined(blocks.size());
      Blob scales(byte_size(encoding.scale_dtype, {kCount / encoding.group_size}));
      Blob biases(encoding.kind == CodeKind::MlxAffine ? scales.size() : 0);
      ASSERT_TRUE(split_blocks(type, blocks, codes, scales, biases));
      ASSERT_TRUE(decode(encoding, {kCount, codes, scales, biases}, F32,
                         std::as_writable_bytes(std::span(decoded))));
      EXPECT_EQ(decoded, expected);
      if (encoding.scale_dtype == F32) return;
      join_blocks(type, codes, scales, biases, joined);
      EXPECT_EQ(joined, blocks);
    });
  }
}

}  // namespace
}  // namespace graftfs::numbers
