#include "codec/npy.h"

#include <gmock/gmock.h>

namespace graftfs {
namespace {

using testing::HasSubstr;

TEST(Npy, HeaderIsWhatNumpyWrites) {
  const std::string fields = "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }";
  EXPECT_EQ(npy_header(Dtype::F32, {2, 3}),
            std::string("\x93NUMPY\x01\x00\x76\x00", 10) + fields + std::string(58, ' ') + "\n");
}

TEST(Npy, ShapesArePythonTuples) {
  EXPECT_THAT(npy_header(Dtype::U8, {}), HasSubstr("'shape': (), }"));
  EXPECT_THAT(npy_header(Dtype::U8, {7}), HasSubstr("'shape': (7,), }"));
  EXPECT_THAT(npy_header(Dtype::U8, {0, 4}), HasSubstr("'shape': (0, 4), }"));
}

TEST(Npy, DataIsAlignedAndTheLengthIsStatedAtEveryRank) {
  for (Shape shape; shape.size() <= kMaxRank; shape.push_back(1'000'000)) {
    const std::string header = npy_header(Dtype::F16, shape);
    EXPECT_EQ(header.size() % 64, 0U);
    EXPECT_EQ(static_cast<uint8_t>(header[8]) + 256U * static_cast<uint8_t>(header[9]),
              header.size() - 10);
    EXPECT_EQ(header.back(), '\n');
  }
}

TEST(Npy, EveryDtypeIsKeptWidenedOrRefused) {
  using enum Dtype;
  const std::vector<std::pair<Dtype, std::string>> kept{
      {BOOL, "|b1"}, {U8, "|u1"},  {I8, "|i1"},  {I16, "<i2"}, {U16, "<u2"},
      {F16, "<f2"},  {I32, "<i4"}, {U32, "<u4"}, {F32, "<f4"}, {C64, "<c8"},
      {F64, "<f8"},  {I64, "<i8"}, {U64, "<u8"}};
  for (const auto& [dtype, description] : kept) {
    EXPECT_EQ(npy_dtype(dtype), dtype);
    EXPECT_THAT(npy_header(dtype, {1}), HasSubstr("'descr': '" + description + "'"));
  }
  for (const Dtype dtype : {BF16, F8_E5M2, F8_E4M3, F8_E8M0, F8_E4M3FNUZ, F8_E5M2FNUZ})
    EXPECT_EQ(npy_dtype(dtype), F32);
  for (const Dtype dtype : {F4, F6_E2M3, F6_E3M2}) EXPECT_EQ(npy_dtype(dtype), std::nullopt);
}

}  // namespace
}  // namespace graftfs
