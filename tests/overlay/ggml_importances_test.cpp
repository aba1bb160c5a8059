#include <gtest/gtest.h>

#include <random>

#include "base/error.h"
#include "overlay/model/quant/forms.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

Tensor positive_tensor(const Shape& shape, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(element_count(shape));
  for (float& value : values) value = std::lognormal_distribution<float>()(random);
  return {Dtype::F32, shape,
          inline_data(std::string(reinterpret_cast<const char*>(values.data()),
                                  values.size() * sizeof(float)))};
}

// A pass has 113 of these rows, so passes and matrices end at different places.
TEST(GgmlImportances, EachMatrixHasItsOwnHoweverTheRowsAreCut) {
  const Tensor weight = positive_tensor({3, 50, 576}, 1);
  const Tensor importances = positive_tensor({3, 576}, 2);
  std::string expected;
  for (uint64_t matrix = 0; matrix < 3; ++matrix) {
    const Tensor own = cut(importances, 0, matrix, 1);
    expected += read_all(*encode_ggml(take(weight, matrix), Dtype::Q4_0, &own).data());
  }
  const DataPtr blocks = encode_ggml(weight, Dtype::Q4_0, &importances).data();
  EXPECT_TRUE(read_all(*blocks) == expected);
  for (const uint64_t offset : {7, 16000, 36001})
    EXPECT_TRUE(read_all(*slice(blocks, offset, 999)) == expected.substr(offset, 999)) << offset;
}

TEST(GgmlImportances, EnterTheKeyOnlyOfTypesThatUseThem) {
  const Tensor weight = positive_tensor({4, 256}, 1);
  const Tensor some = positive_tensor({1, 256}, 2), other = positive_tensor({1, 256}, 3);
  const auto key = [&](Dtype dtype, const Tensor* importances) {
    return encode_ggml(weight, dtype, importances).data()->traits().digest;
  };
  EXPECT_TRUE(key(Dtype::Q4_K, &some) != key(Dtype::Q4_K, &other));
  EXPECT_TRUE(key(Dtype::Q4_K, &some) != key(Dtype::Q4_K, nullptr));
  for (const Dtype dtype : {Dtype::Q8_0, Dtype::F16})
    EXPECT_TRUE(key(dtype, &some) == key(dtype, nullptr)) << dtype_name(dtype);
}

TEST(GgmlImportances, MustFitTheWeight) {
  const Tensor weight = positive_tensor({2, 4, 256}, 1);
  for (const Shape& shape : {Shape{1, 256}, Shape{2, 512}, Shape{512}}) {
    const Tensor importances = positive_tensor(shape, 2);
    EXPECT_THROW(encode_ggml(weight, Dtype::Q4_K, &importances), Error);
  }
}

}  // namespace
}  // namespace graftfs
