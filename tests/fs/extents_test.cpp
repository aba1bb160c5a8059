// Files as a container may lay them out that pads, and that puts copied and computed tensors
// together.

#include <random>

#include "fs/batch/export.h"
#include "fs/batch/verify.h"
#include "fs/batch/warm.h"
#include "overlay/tensor/reshape.h"
#include "tests/fs/fixtures.h"

namespace graftfs {
namespace {

// The parameter is FileContents::caches_copies.
class PaddedFile : public testing::TestWithParam<bool> {
 protected:
  static constexpr uint64_t kCopiedBytes = 4 * kMiB;

  PaddedFile() {
    const std::string bytes = pattern(kCopiedBytes + kMiB);
    replace_file(folder.path / "source", bytes);
    const auto source = open_local_file(folder.path / "source", "source", "source", {true});
    const DataPtr header = inline_data(expected);
    std::vector<PlacedTensor> tensors;
    const auto place = [&](uint64_t gap, uint64_t from, uint64_t length, bool is_computed) {
      const DataPtr data = source_data(source, from, length);
      expected.append(gap, '\0');
      tensors.push_back(placed_at(expected.size(),
                                  is_computed ? computed_copy(data, [this] { ++passes; }) : data));
      expected += bytes.substr(from, length);
    };
    place(26, 1, 700'001, true);
    place(31, 2, kCopiedBytes - 5, false);
    place(0, 3, 33, true);
    place(9000, 4, 5, false);
    place(7, 5, 1000, true);
    expected.append(24, '\0');
    file = tensor_file("file", {header, PlacedTensors(tensors), expected.size(), GetParam()});
    plan.views.push_back({.files = {file}});
  }

  void expect_right_reads() {
    Engine engine(cache, 2);
    const auto reader = reader_of(engine, file);
    Answer opened;
    reader->open(true, nullptr, [&](const std::string& error, const Backing& backing) {
      opened.give(backing.file() != nullptr ? read_file(backing.file()->path(), kGiB)
                                            : expected + error);
    });
    EXPECT_TRUE(soon(opened) == expected) << "the kernel would be given other bytes";
    std::mt19937_64 random(1);
    for (const Extent& extent : file->extents) {
      for (int tries = 0; tries < 12; ++tries) {
        const uint64_t offset =
            extent.offset - std::min(extent.offset, random() % 3 * (random() % 100));
        const uint64_t length = 1 + random() % (uint64_t{2} << random() % 19);
        ASSERT_TRUE(read_through(*reader, offset, length) == expected.substr(offset, length))
            << length << " at " << offset;
      }
    }
    EXPECT_TRUE(read_through(*reader, 0, kGiB) == expected);
  }

  void expect_right_export(const std::string& name) {
    Engine engine(cache, 2, Purpose::Read);
    export_plan(engine, plan, folder.path / name, {});
    EXPECT_TRUE(read_file(folder.path / name / "file", kGiB) == expected);
  }

  void warm() {
    Engine engine(cache, 2);
    warm_cache(engine, plan, {});
  }

  const TemporaryFolder folder;
  const std::shared_ptr<Cache> cache = std::make_shared<Cache>(folder.path / "cache", 64 * kMiB);
  std::string expected = "header";
  std::atomic<int> passes = 0;
  ViewFilePtr file;
  Plan plan;
};

TEST_P(PaddedFile, IsReadAndExportedFromAnEmptyCache) {
  expect_right_export("out");
  expect_right_reads();
}

TEST_P(PaddedFile, IsReadAndExportedFromAWarmCacheWithoutComputing) {
  warm();
  passes = 0;
  expect_right_reads();
  expect_right_export("out");
  EXPECT_EQ(passes, 0);

  EXPECT_THAT(verify_plan(plan, *cache, 2, false).faults, testing::IsEmpty());
  EXPECT_GT(passes, 0);
}

TEST_P(PaddedFile, TakesCacheForItsCopiesOnlyIfAsked) {
  warm();
  const std::vector<CacheItem> items = cache->list().items;
  ASSERT_EQ(items.size(), 1);
  EXPECT_TRUE(items[0].finished);
  EXPECT_EQ(items[0].charge() > kCopiedBytes, GetParam());
}

TEST_P(PaddedFile, DoesNotShowWhatAPartialShardHadInItsPadding) {
  if (CachedShard shard(cache.get(), file, "file"); shard.claim() == CachedShard::Claim::Writing)
    File(shard.entry()->folder() / "part", O_WRONLY).write(0, bytes_of(pattern(file->size)));
  else
    FAIL();
  warm();
  expect_right_reads();
}

INSTANTIATE_TEST_SUITE_P(CachesCopies, PaddedFile, testing::Bool());

// All that a chunk needs is paged in or downloaded first, so more would cost time for every chunk.
TEST(Extents, APermutedStackNeedsOnlyTheMatricesThatAreRead) {
  const TemporaryFolder folder;
  File(folder.path / "source", O_WRONLY | O_CREAT).resize(64 * kMiB);
  const DataPtr source = whole_file_data(open_local_file(folder.path / "source", "", ""));
  const auto needed = [&](const Shape& shape, const std::vector<size_t>& axes) {
    Needs needs;
    permute(Tensor(Dtype::U8, shape, source), axes).data()->collect(33 * kMiB, 1, needs);
    return std::pair(needs.spans.at(0).offset / kMiB, needs.spans.at(0).length / kMiB);
  };
  EXPECT_THAT(needed({64, 1024, 1024}, {0, 2, 1}), testing::Pair(33, 1));
  EXPECT_THAT(needed({4, 4096, 4096}, {0, 2, 1}), testing::Pair(32, 16));
  EXPECT_THAT(needed({4, 4096, 4096}, {2, 1, 0}), testing::Pair(0, 64));
}

TEST(Extents, TensorsThatOverlapAreRefused) {
  const PlacedTensors tensors({placed_at(6, zero_data(8)), placed_at(13, zero_data(8))});
  EXPECT_THROW(tensor_file("file", {inline_data("header"), tensors}), Error);
}

}  // namespace
}  // namespace graftfs
