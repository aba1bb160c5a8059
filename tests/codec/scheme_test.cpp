#include "codec/scheme.h"

#include <gmock/gmock.h>

#include <random>

#include "base/error.h"
#include "tests/codec/scheme_model.h"
#include "tests/codec/targets.h"

namespace graftfs::numbers {
namespace {

// Each row is of one awkward kind, times a power of two within the given range.
Values awkward_weight(Dtype dtype, const Shape& shape, int lowest, int highest) {
  std::mt19937 random(7);
  std::uniform_real_distribution<float> unit(-1, 1);
  std::uniform_int_distribution<int> exponents(lowest, highest), quarters(-24, 24);
  Values weight;
  for (uint64_t row = 0; row < shape[0]; ++row) {
    const int exponent = exponents(random);
    const float constant = unit(random);
    for (uint64_t column = 0; column < shape[1]; ++column) {
      const float x = unit(random);
      const float tie = static_cast<float>(quarters(random)) / 32;
      const std::array kinds{x,
                             std::abs(x),
                             -std::abs(x),
                             constant,
                             0.75F + x / 100,
                             x * 0,
                             column % 16 == 0 ? 0.75F : tie,
                             column % 16 == 0 ? 15.0F / 16 : tie,
                             column % 50 == 0 ? x : 0,
                             std::ldexp(x, exponents(random) - highest)};
      weight.push_back(rounded(dtype, std::ldexp(kinds[row % kinds.size()], exponent)));
    }
  }
  return weight;
}

// Encodes `step` units at a time. Returns no parts if the scheme refuses.
std::vector<OddBuffer> encode_in_runs(const Scheme& scheme, Dtype dtype, const Shape& shape,
                                      ConstBytes values, float magnitude, uint64_t step,
                                      const Values& importances = {}) {
  const std::vector<SchemePart> layout = scheme.parts(dtype, shape);
  std::vector<OddBuffer> parts;
  parts.reserve(layout.size());
  for (const SchemePart& part : layout) parts.emplace_back(byte_size(part.dtype, part.shape));
  if (!importances.empty()) step *= shape.back() / scheme.unit_elements(shape);  // Whole rows.
  const uint64_t unit_bytes = scheme.unit_elements(shape) * dtype_width(dtype);
  // Backwards, so that a run that writes past its end spoils one already made.
  for (uint64_t run = ceil_div(values.size(), unit_bytes * step); run-- > 0;) {
    const auto cut = [&](auto all, uint64_t unit) {
      const auto rest = all.subspan(std::min(run * step * unit, all.size()));
      return rest.first(std::min(step * unit, rest.size()));
    };
    std::vector<Bytes> out(parts.size());
    for (size_t i = 0; i < out.size(); ++i) out[i] = cut(parts[i].bytes(), layout[i].unit_bytes);
    if (!scheme.encode({dtype, shape, cut(values, unit_bytes), magnitude, importances}, out))
      return {};
  }
  return parts;
}

void expect_as_modelled(const Scheme& scheme, Dtype dtype, const Shape& shape, const Values& weight,
                        const std::vector<uint64_t>& steps = {1, 19, 100000},
                        const Values& importances = {}) {
  SCOPED_TRACE(fmt::format("{} {} in groups of {}", dtype_name(dtype), shape_text(shape),
                           scheme.facts().group_size));
  const std::vector<Blob> expected = SchemeModel(scheme, dtype).encode(weight, shape, importances);
  const float peak = SchemeModel::peak_of(weight);
  OddBuffer in(stored(dtype, weight));
  on_every_target([&] {
    for (const uint64_t step : steps) {
      const auto parts = encode_in_runs(scheme, dtype, shape, in.bytes(), peak, step, importances);
      ASSERT_EQ(parts.size(), expected.size());
      for (size_t i = 0; i < parts.size(); ++i)
        EXPECT_TRUE(parts[i].holds(expected[i])) << "part " << i << ", step " << step;
    }
  });
}

bool accepts_row(std::string_view scheme, Dtype dtype, const Values& row, float magnitude = 1) {
  return !encode_in_runs(*make_scheme(scheme), dtype, {1, row.size()}, stored(dtype, row),
                         magnitude, 1000)
              .empty();
}

class EveryScheme : public testing::TestWithParam<std::string_view> {};

TEST_P(EveryScheme, FollowsItsDefinitionOnAwkwardValues) {
  const Shape shape{131, 128};
  for (const Dtype dtype : kPlainFloats) {
    const Format format = format_of(dtype);
    const int least = -format.bias - format.mantissa_bits;
    for (const auto& [lowest, highest] : {std::pair{-8, 2},
                                          {least, format.bias - 1},
                                          {least, 10 - format.bias},
                                          {format.bias - 3, format.bias - 1}}) {
      expect_as_modelled(*make_scheme(GetParam()), dtype, shape,
                         awkward_weight(dtype, shape, lowest, highest));
    }
  }
}

TEST_P(EveryScheme, RefusesNanAndInfinityAnywhere) {
  on_every_target([] {
    for (const Dtype dtype : kPlainFloats) {
      Values row(384, 1);
      EXPECT_TRUE(accepts_row(GetParam(), dtype, row));
      for (const float bad : {kNan, kInfinity, -kInfinity}) {
        for (const size_t at : {0, 1, 15, 16, 200, 383}) {
          row[at] = bad;
          EXPECT_FALSE(accepts_row(GetParam(), dtype, row)) << bad << " at " << at;
          row[at] = 1;
        }
      }
    }
  });
}

std::vector<std::string_view> schemes_with_an_encoder() {
  std::vector<std::string_view> names = scheme_names();
  std::erase_if(names, [](auto name) { return find_scheme(name).family == SchemeFamily::Ggml; });
  return names;
}

INSTANTIATE_TEST_SUITE_P(Schemes, EveryScheme, testing::ValuesIn(schemes_with_an_encoder()));

// Each run of 128 columns is of one kind: usual, with outliers, mostly unused, all unused, tiny,
// huge.
Values awkward_importances(uint64_t columns) {
  std::mt19937 random(11);
  std::lognormal_distribution<float> usual(0, 1);
  Values importances;
  for (uint64_t column = 0; column < columns; ++column) {
    const float x = usual(random);
    const std::array kinds{
        x,          column % 29 == 0 ? x * 1e6F : x, column % 13 == 0 ? x : 0, 0.0F,
        x * 1e-42F, std::min(x, 3.0F) * 1e38F};
    importances.push_back(kinds[column / 128 % kinds.size()]);
  }
  return importances;
}

Values normal_weight(Dtype dtype, const Shape& shape) {
  std::mt19937 random(5);
  std::normal_distribution<float> normal(0, 0.05F);
  Values weight(element_count(shape));
  for (float& value : weight) value = rounded(dtype, normal(random));
  return weight;
}

// The values that a weight's codes stand for, without any rounding.
std::vector<double> decoded(const Scheme& scheme, Dtype dtype, const Shape& shape,
                            const Values& weight, const Values& importances) {
  const Scheme::Facts& facts = scheme.facts();
  auto parts = encode_in_runs(scheme, dtype, shape, stored(dtype, weight),
                              SchemeModel::peak_of(weight), 1000, importances);
  const auto field = [&](size_t part, size_t place, size_t bits) {
    uint64_t code = 0;
    for (size_t bit = 0, at = place * bits; bit < bits; ++bit, ++at)
      code |= (static_cast<uint64_t>(parts.at(part).bytes()[at / 8]) >> at % 8 & 1) << bit;
    return code;
  };
  const auto number = [&](size_t part, size_t place, Dtype type) {
    return value_of(format_of(type), field(part, place, dtype_bits(type)));
  };
  std::vector<double> values;
  for (size_t group = 0; values.size() < weight.size(); ++group) {
    double scale = 0, bias = 0;
    if (facts.name.ends_with("nvfp4"))
      scale =
          value_of(kE4m3, field(1, group, 8)) / (parts.size() > 2 ? number(2, 0, Dtype::F32) : 1);
    else if (facts.name.ends_with("mxfp4"))
      scale = std::ldexp(1.0, static_cast<int>(field(1, group, 8)) - 127);
    else
      scale = number(1, group, dtype);
    if (facts.name.starts_with("mlx-q"))
      bias = number(2, group, dtype);
    else
      EXPECT_GE(scale, 0) << "Marlin would misread it";
    if (facts.name.ends_with("a16")) bias = -std::ldexp(scale, static_cast<int>(facts.bits) - 1);
    for (size_t i = 0; i < facts.group_size; ++i) {
      const uint64_t code = field(0, values.size(), facts.bits);
      const bool is_fp4 = facts.name.ends_with("fp4");
      values.push_back(bias + scale * (is_fp4 ? value_of(kE2m1, code) : static_cast<double>(code)));
    }
  }
  return values;
}

// The weighted squared error of each run of `size` values.
std::vector<double> errors_of(const std::vector<double>& values, const Values& weight,
                              const Values& importances, size_t size) {
  std::vector<double> errors(weight.size() / size);
  for (size_t i = 0; i < weight.size(); ++i)
    errors[i / size] += importances[i % importances.size()] * std::pow(values[i] - weight[i], 2);
  return errors;
}

class EverySearch : public testing::TestWithParam<std::string_view> {};

TEST_P(EverySearch, FollowsItsDefinitionOnAwkwardValues) {
  const Shape shape{11, 768};
  const Values importances = awkward_importances(shape[1]);
  for (const Dtype dtype : kPlainFloats) {
    const Format format = format_of(dtype);
    const int least = -format.bias - format.mantissa_bits;
    for (const auto& [lowest, highest] : {std::pair{-8, 2}, {least, format.bias - 1}})
      expect_as_modelled(*make_scheme(GetParam()), dtype, shape,
                         awkward_weight(dtype, shape, lowest, highest), {1, 7}, importances);
  }
}

TEST_P(EverySearch, MakesNoGroupWorse) {
  const Shape shape{20, 768};
  const auto scheme = make_scheme(GetParam());
  const Values importances = awkward_importances(shape[1]);
  for (const Dtype dtype : kPlainFloats) {
    for (const Values& weight :
         {normal_weight(dtype, shape), awkward_weight(dtype, shape, -22, 14)}) {
      const auto errors = [&](const Values& given) {
        return errors_of(decoded(*scheme, dtype, shape, weight, given), weight, importances,
                         scheme->facts().group_size);
      };
      const std::vector<double> plain = errors({}), searched = errors(importances);
      // The search compares in F32, which cannot tell errors as small as these.
      const std::vector<double> sizes = errors_of(std::vector<double>(weight.size()), weight,
                                                  importances, scheme->facts().group_size);
      for (size_t group = 0; group < plain.size(); ++group)
        ASSERT_LE(searched[group], plain[group] * 1.0001 + sizes[group] * 1e-13)
            << dtype_name(dtype) << " group " << group;
    }
  }
}

TEST_P(EverySearch, GainsUnderImportancesOfAnySizeAndSparesUnusedColumns) {
  const Shape shape{32, 768};
  const auto scheme = make_scheme(GetParam());
  const Values importances = awkward_importances(shape[1]);
  const Values weight = normal_weight(Dtype::BF16, shape);
  const auto plain = decoded(*scheme, Dtype::BF16, shape, weight, {});
  const auto searched = decoded(*scheme, Dtype::BF16, shape, weight, importances);
  const auto error = [&](const std::vector<double>& values, const Values& by, size_t kind) {
    const std::vector<double> errors = errors_of(values, weight, by, 128);
    double sum = 0;
    for (size_t run = kind; run < errors.size(); run += shape[1] / 128) sum += errors[run];
    return sum;
  };
  const double share = GetParam().ends_with("mxfp4") ? 0.99 : 0.85;
  for (const size_t kind : {0, 1, 2, 4, 5}) {
    EXPECT_LT(error(searched, importances, kind), share * error(plain, importances, kind)) << kind;
    EXPECT_LT(error(searched, {1}, kind), 3 * error(plain, {1}, kind)) << kind;
  }
  EXPECT_EQ(error(searched, {1}, 3), error(plain, {1}, 3));
}

std::vector<std::string_view> schemes_with_a_search() {
  std::vector<std::string_view> names = schemes_with_an_encoder();
  std::erase_if(names, [](auto name) { return !find_scheme(name).takes_importances; });
  return names;
}

INSTANTIATE_TEST_SUITE_P(Schemes, EverySearch, testing::ValuesIn(schemes_with_a_search()));

TEST(Schemes, SearchAtEveryGroupSize) {
  const Shape shape{13, 384};
  const Values weight = normal_weight(Dtype::BF16, shape);
  for (const auto* name : {"mlx-q3", "w4a16"}) {
    for (const uint64_t size : {32, 64, 128})
      expect_as_modelled(*make_scheme(name, size), Dtype::BF16, shape, weight, {1, 13},
                         awkward_importances(shape[1]));
  }
}

TEST(Schemes, FollowTheirDefinitionAtEveryGroupSize) {
  const Shape shape{23, 384};
  const Values weight = awkward_weight(Dtype::BF16, shape, -8, 2);
  for (const auto* name :
       {"mlx-q2", "mlx-q3", "mlx-q4", "mlx-q5", "mlx-q6", "mlx-q8", "w4a16", "w8a16"}) {
    SCOPED_TRACE(name);
    for (const uint64_t size : {32, 64, 128})
      expect_as_modelled(*make_scheme(name, size), Dtype::BF16, shape, weight);
  }
}

TEST(Schemes, Fp8TakesRowsOfAnyLength) {
  for (const Shape& shape : {Shape{1, 1}, {257, 7}, {130, 261}, {3, 4357}}) {
    for (const Dtype dtype : kPlainFloats) {
      const Values weight = awkward_weight(dtype, shape, -3, 2);
      expect_as_modelled(*make_scheme("fp8"), dtype, shape, weight);
      expect_as_modelled(*make_scheme("fp8-block"), dtype, shape, weight);
    }
  }
}

// Appends groups that start with `peak`. The rest are both zeros, and then each BF16 value of
// either sign in the `binades` below the peak.
void append_sweep(Values& weight, uint64_t peak, uint64_t binades, size_t group_size) {
  const Format format = format_of(Dtype::BF16);
  const auto append = [&](uint64_t code) {
    if (weight.size() % group_size == 0)
      weight.push_back(static_cast<float>(value_of(format, peak)));
    weight.push_back(static_cast<float>(value_of(format, code)));
  };
  for (const uint64_t sign : {0, 0x8000}) {
    append(sign);
    for (uint64_t code = peak - binades * 128; code < peak; ++code) append(sign + code);
  }
  while (weight.size() % group_size != 0) append(0);
}

TEST(Schemes, Fp8RoundsEveryQuotientOfBf16) {
  constexpr uint64_t kColumns = 5184;
  Values weight;
  for (uint64_t fraction = 0; fraction < 128; ++fraction)
    append_sweep(weight, (21 + fraction * 11 % 234) * 128 + fraction, 20, kColumns);
  expect_as_modelled(*make_scheme("fp8"), Dtype::BF16, {128, kColumns}, weight, {128});
}

TEST(Schemes, Nvfp4RoundsEveryBf16UnderEveryScale) {
  // The first gives a global scale of 1, under which quotients can be ties.
  for (const uint64_t largest : {0x4528, 0x3DCD}) {
    Values weight;
    for (uint64_t peak = largest; peak > largest - 19 * 128; peak -= 13)
      append_sweep(weight, peak, 5, 16);
    expect_as_modelled(*make_scheme("nvfp4"), Dtype::BF16, {1, weight.size()}, weight, {100000});
  }
}

TEST(Schemes, MlxAffineMatchesAGroupFromMlx) {
  Values ramp(32);
  for (size_t i = 0; i < ramp.size(); ++i) ramp[i] = (static_cast<float>(i) - 10) / 16;
  const auto parts = encode_in_runs(*make_scheme("mlx-q4", 32), Dtype::BF16, {1, 32},
                                    stored(Dtype::BF16, ramp), 0, 1);
  ASSERT_EQ(parts.size(), 3);
  EXPECT_TRUE(parts[0].holds(packed({0xBCCDDEEF, 0x8899AAAB, 0x44556677, 0x00112233}, 32)));
  EXPECT_TRUE(parts[1].holds(packed({0xBE06}, 16)));
  EXPECT_TRUE(parts[2].holds(packed({0x3FA8}, 16)));
}

TEST(Schemes, RefuseAScaleThatIsNotFinite) {
  on_every_target([] {
    Values extremes(64, 0x1.8p127F);
    extremes[1] = -extremes[0];
    EXPECT_FALSE(accepts_row("mlx-q4", Dtype::BF16, extremes));
    EXPECT_FALSE(accepts_row("mxfp4", Dtype::BF16, Values(32, 0x1.Cp127F)));
    EXPECT_FALSE(accepts_row("mxfp4", Dtype::F16, Values(32, 57344)));
    EXPECT_TRUE(accepts_row("mxfp4", Dtype::F16, Values(32, 57312)));
    EXPECT_FALSE(accepts_row("nvfp4", Dtype::BF16, Values(16, 1), kNan));
  });
}

TEST(Schemes, NameAndShapeTheirParts) {
  const auto describe = [](std::string_view name, const Shape& shape) {
    std::string text;
    for (const SchemePart& part : make_scheme(name)->parts(Dtype::F16, shape))
      text += fmt::format("{} {}{} ", part.suffix, dtype_name(part.dtype), shape_text(part.shape));
    return text;
  };
  EXPECT_EQ(describe("mlx-q3", {2, 5, 128}),
            ".weight U32[2, 5, 12] .scales F16[2, 5, 2] .biases F16[2, 5, 2] ");
  EXPECT_EQ(describe("mlx-nvfp4", {5, 32}), ".weight U32[5, 4] .scales U8[5, 2] ");
  EXPECT_EQ(describe("fp8", {5, 7}), ".weight F8_E4M3[5, 7] .weight_scale F16[5, 1] ");
  EXPECT_EQ(describe("fp8-block", {129, 7}), ".weight F8_E4M3[129, 7] .weight_scale F16[2, 1] ");
  EXPECT_EQ(describe("w4a16", {5, 128}),
            ".weight_packed I32[5, 16] .weight_scale F16[5, 1] .weight_shape I64[2] ");
  EXPECT_EQ(describe("nvfp4", {5, 32}),
            ".weight_packed U8[5, 16] .weight_scale F8_E4M3[5, 2] .weight_global_scale F32[1] ");
  EXPECT_EQ(describe("mxfp4", {5, 32}), ".weight_packed U8[5, 16] .weight_scale U8[5, 1] ");
  EXPECT_THROW(describe("fp8-block", {2, 100, 128}), Error);
}

TEST(Schemes, SayWhatIsWrongWithARequest) {
  const auto says = [](const char* text) {
    return testing::ThrowsMessage<Error>(testing::HasSubstr(text));
  };
  EXPECT_THAT([] { make_scheme("q4"); }, says("unknown scheme 'q4'; use one of fp8, "));
  EXPECT_THAT([] { make_scheme("mlx-q4", 48); }, says("use one of 32, 64, 128"));
  EXPECT_THAT([] { make_scheme("nvfp4", 32); }, says("nvfp4 has no group size 32"));
}

}  // namespace
}  // namespace graftfs::numbers
