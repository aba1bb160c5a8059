#include "codec/arithmetic.h"

#include <bit>
#include <random>

#include "tests/codec/numbers.h"
#include "tests/codec/targets.h"

namespace graftfs::numbers {
namespace {

Values seeded_values(Dtype dtype, size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Values values(count);
  for (size_t i = 0; i < count; ++i)
    values[i] = i % 7 == 3 ? -0.0F : rounded(dtype, normal(random));
  return values;
}

TEST(Widen, IsExactForEveryHalfWidthValue) {
  for (const Dtype dtype : {Dtype::BF16, Dtype::F16}) {
    Values values = every_value(dtype);
    values.insert(values.end(), {kInfinity, -kInfinity, kNan});
    OddBuffer in(stored(dtype, values));
    const Blob expected = stored(Dtype::F32, values);
    on_every_target([&] {
      Values out(values.size());
      widen(dtype, in.bytes(), out);
      EXPECT_TRUE(stored(Dtype::F32, out) == expected);
    });
  }
}

TEST(Widen, ReadsEveryFloat8Code) {
  const auto check = [](Dtype dtype, const auto& value) {
    for (int code = 0; code < 256; ++code) {
      const Blob in{std::byte(code)};
      Values out(1);
      widen(dtype, in, out);
      const auto expected = static_cast<float>(value(code));
      EXPECT_EQ(stored(Dtype::F32, out), stored(Dtype::F32, {expected})) << code;
      EXPECT_EQ(all_finite(dtype, in), std::isfinite(expected)) << code;
    }
  };
  check(Dtype::F8_E4M3, [](int code) { return code % 128 == 127 ? kNan : value_of(kE4m3, code); });
  check(Dtype::F8_E8M0, [](int code) { return code == 255 ? kNan : std::exp2(code - 127); });
  check(Dtype::F8_E4M3FNUZ, [](int code) {
    return code == 128 ? kNan : value_of({4, 3, 8}, code);
  });
  check(Dtype::F8_E5M2FNUZ, [](int code) {
    return code == 128 ? kNan : value_of({5, 2, 16}, code);
  });
  check(Dtype::F8_E5M2, [](int code) {
    const double value = value_of({5, 2, 15}, code);
    return code % 128 > 124 ? std::nan("") : code % 128 == 124 ? value * HUGE_VAL : value;
  });
}

TEST(Narrow, RoundsAtAndBesideEveryTie) {
  for (const Dtype dtype : {Dtype::BF16, Dtype::F16}) {
    const Values exact = every_value(dtype);
    Values values;
    for (size_t i = 1; i < exact.size(); ++i) {
      const float tie = exact[i - 1] / 2 + exact[i] / 2;
      values.insert(values.end(), {exact[i], tie, std::nextafter(tie, kInfinity),
                                   std::nextafter(tie, -kInfinity)});
    }
    const Blob expected = stored(dtype, values);
    on_every_target([&] {
      OddBuffer out(expected.size());
      EXPECT_TRUE(narrow(values, dtype, out.bytes()));
      EXPECT_TRUE(out.holds(expected));
    });
  }
}

TEST(Narrow, RefusesFromTheFirstValueThatOverflows) {
  on_every_target([] {
    Blob out(2);
    for (const auto& [dtype, limit] :
         {std::pair{Dtype::F16, 65520.0F}, {Dtype::BF16, 0x1.FFp127F}}) {
      EXPECT_TRUE(narrow(Values{std::nextafter(limit, 0.0F)}, dtype, out));
      EXPECT_FALSE(narrow(Values{limit}, dtype, out));
      EXPECT_FALSE(narrow(Values{-limit}, dtype, out));
      // Rounding would carry this NaN into -0.
      EXPECT_FALSE(narrow(Values{std::bit_cast<float>(0x7FFFFFFF)}, dtype, out));
    }
  });
}

TEST(Convert, HandlesEveryPairOfDtypesAndEveryTail) {
  on_every_target([] {
    for (const Dtype from : kPlainFloats) {
      for (const Dtype to : kPlainFloats) {
        for (unsigned count = 0; count < 40; ++count) {
          const Values values = seeded_values(from, count, count);
          OddBuffer in(stored(from, values)), out(size_t{count} * dtype_width(to));
          EXPECT_TRUE(convert(from, in.bytes(), to, out.bytes()));
          EXPECT_TRUE(out.holds(stored(to, values)));
        }
      }
    }
  });
}

TEST(Arithmetic, RefusesNanAndInfinityInEveryPosition) {
  on_every_target([] {
    for (const Dtype dtype : kPlainFloats) {
      for (const float bad : {kNan, kInfinity, -kInfinity}) {
        for (size_t at = 0; at < 35; ++at) {
          Values values(35, 1);
          values[at] = bad;
          const Blob in = stored(dtype, values);
          Blob out(in.size());
          const WeightedTerm term{dtype, in, 0};
          EXPECT_FALSE(all_finite(dtype, in));
          EXPECT_FALSE(std::isfinite(largest_magnitude(dtype, in)));
          EXPECT_FALSE(convert(dtype, in, Dtype::BF16, out));
          EXPECT_FALSE(add_constant(dtype, in, 1, out));
          EXPECT_FALSE(multiply_constant(dtype, in, 0, out));
          EXPECT_FALSE(weighted_sum({&term, 1}, dtype, out));
        }
      }
    }
  });
}

TEST(AllFinite, ReadsWideFloatsAndPassesIntegers) {
  const std::array doubles{1e300, -1.0, static_cast<double>(kInfinity)};
  const ConstBytes bytes = std::as_bytes(std::span(doubles));
  EXPECT_TRUE(all_finite(Dtype::F64, bytes.first(16)));
  EXPECT_FALSE(all_finite(Dtype::F64, bytes));
  EXPECT_TRUE(all_finite(Dtype::I64, bytes));
  EXPECT_FALSE(all_finite(Dtype::C64, stored(Dtype::F32, {1, kNan})));
}

TEST(LargestMagnitude, IsFoundInEveryPosition) {
  on_every_target([] {
    for (const Dtype dtype : kPlainFloats) {
      EXPECT_EQ(largest_magnitude(dtype, {}), 0);
      for (size_t at = 0; at < 35; ++at) {
        Values values(35, 2);
        values[at] = -3;
        EXPECT_EQ(largest_magnitude(dtype, OddBuffer(stored(dtype, values)).bytes()), 3);
      }
    }
  });
}

TEST(Constants, AreAppliedInF32AndRoundedOnce) {
  for (const Dtype dtype : kPlainFloats) {
    const Values values = seeded_values(dtype, 1003, 1);
    Values sums, products;
    for (const float value : values) {
      sums.push_back(value + 0.3F);
      products.push_back(value * 0.3F);
    }
    on_every_target([&] {
      OddBuffer in(stored(dtype, values)), out(in.bytes().size());
      EXPECT_TRUE(add_constant(dtype, in.bytes(), 0.3F, out.bytes()));
      EXPECT_TRUE(out.holds(stored(dtype, sums)));
      EXPECT_TRUE(multiply_constant(dtype, in.bytes(), 0.3F, out.bytes()));
      EXPECT_TRUE(out.holds(stored(dtype, products)));
    });
  }
}

TEST(Constants, OverflowOnlyWhereAResultDoes) {
  on_every_target([] {
    const Blob in = stored(Dtype::F16, {-60000});
    Blob out(2);
    EXPECT_TRUE(add_constant(Dtype::F16, in, 100000, out));
    EXPECT_FALSE(multiply_constant(Dtype::F16, in, 2, out));
  });
}

TEST(WeightedSum, AddsMixedDtypesLeftToRight) {
  constexpr size_t kCount = 5003;
  const Values a = seeded_values(Dtype::BF16, kCount, 1);
  const Values b = seeded_values(Dtype::F16, kCount, 2);
  const Values c = seeded_values(Dtype::F32, kCount, 3);
  Values sums;
  for (size_t i = 0; i < kCount; ++i) sums.push_back(0.1F * a[i] + 0.7F * b[i] + 0.3F * c[i]);
  OddBuffer x(stored(Dtype::BF16, a)), y(stored(Dtype::F16, b)), z(stored(Dtype::F32, c));
  const std::vector<WeightedTerm> terms{
      {Dtype::BF16, x.bytes(), 0.1F}, {Dtype::F16, y.bytes(), 0.7F}, {Dtype::F32, z.bytes(), 0.3F}};
  on_every_target([&] {
    for (const Dtype dtype : kPlainFloats) {
      OddBuffer out(kCount * dtype_width(dtype));
      EXPECT_TRUE(weighted_sum(terms, dtype, out.bytes()));
      EXPECT_TRUE(out.holds(stored(dtype, sums)));
    }
  });
}

}  // namespace
}  // namespace graftfs::numbers
