// What a chain of permutations costs is counted in the bytes that it reads, not timed.

#include <numeric>

#include "base/parallel.h"
#include "overlay/tensor/reshape.h"
#include "tests/fs/fixtures.h"

namespace graftfs {
namespace {

// Each word holds its own number.
class CountedWords final : public Data {
 public:
  explicit CountedWords(uint64_t words) : Data({.size = 4 * words, .computed = true}) {}

  void read(uint64_t offset, Bytes out) const override {
    if (fails) fail("an injected fault");
    bytes_read += out.size();
    const std::span words(reinterpret_cast<uint32_t*>(out.data()), out.size() / 4);
    std::iota(words.begin(), words.end(), offset / 4);
  }
  void collect(uint64_t /*offset*/, uint64_t /*length*/, Needs& /*needs*/) const override {}
  std::string origin() const override { return "counted"; }

  mutable std::atomic<uint64_t> bytes_read = 0;
  std::atomic<bool> fails = false;
};

// The words of `data`, read in chunks by several threads, as an export does.
std::vector<uint32_t> words_of(const DataPtr& data) {
  constexpr uint64_t kStep = 512 * kKiB;
  std::vector<uint32_t> words(data->size() / 4);
  const Bytes all = std::as_writable_bytes(std::span(words));
  parallel_for(ceil_div(all.size(), kStep), 3, [&](size_t chunk) {
    data->read(chunk * kStep,
               all.subspan(chunk * kStep, std::min(kStep, all.size() - chunk * kStep)));
  });
  return words;
}

Tensor transposed_and_copied(const Tensor& stack) {
  const Tensor transposed = permute(stack, {0, 2, 1});
  return {Dtype::U32, transposed.shape(), computed_copy(transposed.data())};
}

TEST(PermuteChains, ComputeTheirInputOnce) {
  for (const Shape& shape : {Shape{1, 250, 1001}, {5, 300, 701}, {2, 1500, 1501}}) {
    const uint64_t rows = shape[1], columns = shape[2];
    const auto input = std::make_shared<CountedWords>(element_count(shape));
    Tensor tensor(Dtype::U32, shape, input);
    for (int step = 0; step < 3; ++step) tensor = transposed_and_copied(tensor);
    const std::vector<uint32_t> words = words_of(tensor.data());
    EXPECT_EQ(input->bytes_read, input->size()) << shape_text(shape);

    uint64_t wrong = 0;
    for (uint64_t place = 0; place < words.size(); ++place) {
      const uint64_t within = place % (rows * columns);
      wrong += words[place] != place - within + within % rows * columns + within / rows ? 1 : 0;
    }
    EXPECT_EQ(wrong, 0) << shape_text(shape);
  }
}

TEST(PermuteChains, AFailureReachesEveryThreadAndIsNotKept) {
  const Shape shape{1, 1500, 1501};
  const auto input = std::make_shared<CountedWords>(element_count(shape));
  const DataPtr twice =
      transposed_and_copied(transposed_and_copied({Dtype::U32, shape, input})).data();
  input->fails = true;
  EXPECT_THAT([&] { words_of(twice); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("injected")));
  input->fails = false;
  EXPECT_TRUE(words_of(twice) == words_of(input));
}

}  // namespace
}  // namespace graftfs
