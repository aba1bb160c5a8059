// Each Cache stands for a process, since its locks belong to its own open file.

#include <sys/resource.h>

#include <csignal>

#include "base/lru.h"
#include "fs/engine/work.h"
#include "tests/fs/fixtures.h"

namespace graftfs {
namespace {

using State = CachedShard::State;
using Claim = CachedShard::Claim;

// While it lives, every write to a file fails, as on a full disk.
class FullDisk {
 public:
  FullDisk() {
    std::signal(SIGXFSZ, SIG_IGN);
    ::getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit none{0, before_.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &none);
  }
  ~FullDisk() { ::setrlimit(RLIMIT_FSIZE, &before_); }

 private:
  rlimit before_{};
};

class CacheTest : public testing::Test {
 protected:
  std::shared_ptr<Cache> process(uint64_t limit = 64 * kMiB) const {
    return std::make_shared<Cache>(folder.path, limit);
  }

  std::shared_ptr<CachedShard> shard(uint64_t limit = 64 * kMiB) const {
    return std::make_shared<CachedShard>(process(limit).get(), file, "file");
  }

  static bool store(const std::shared_ptr<CachedShard>& into, size_t index) {
    return into->store(index, ChunkWork(into, index).compute());
  }

  static void overwrite(const Path& path, uint64_t offset) {
    File(path, O_WRONLY).write(offset, bytes_of("damage"));
  }

  bool is_whole(const std::shared_ptr<const FinishedShard>& finished) const {
    return finished && read_file(finished->file().path(), kGiB) == "header" + content;
  }

  const TemporaryFolder folder;
  const std::string content = pattern(kMiB);  // Two chunks.
  ViewFilePtr file = file_of(computed_copy(inline_data(content)));
};

TEST_F(CacheTest, OneProcessWritesAndAllReadWhatItPublishes) {
  const auto ours = shard(), theirs = shard();
  EXPECT_EQ(ours->state(), State::Reading);
  ASSERT_TRUE(store(ours, 0));
  EXPECT_EQ(ours->state(), State::Writing);
  EXPECT_EQ(theirs->claim(), Claim::Busy);
  EXPECT_NE(theirs->load(0, 0), nullptr);
  EXPECT_EQ(theirs->load(1, 0), nullptr);

  ASSERT_TRUE(store(ours, 1));
  EXPECT_FALSE(ours->publish_or_release(false));
  EXPECT_EQ(ours->state(), State::Reading);
  EXPECT_EQ(theirs->claim(), Claim::Finished);
  EXPECT_TRUE(is_whole(theirs->finished()));
}

TEST_F(CacheTest, AWriterThatStepsDownLeavesItsChunksToTheNext) {
  const auto ours = shard(), theirs = shard();
  ASSERT_TRUE(store(ours, 0));
  ours->publish_or_release(true);
  EXPECT_EQ(ours->state(), State::Reading);
  EXPECT_EQ(ours->find_finished(), nullptr);
  ASSERT_TRUE(store(theirs, 1));
  theirs->publish_or_release(false);
  EXPECT_TRUE(is_whole(ours->find_finished()));
}

TEST_F(CacheTest, WhatADeadWriterLeftFullIsPublishedByTheNext) {
  for (const size_t index : {0, 1}) ASSERT_TRUE(store(shard(), index));
  const auto next = shard();
  EXPECT_EQ(next->find_finished(), nullptr);
  next->publish_or_release(false);
  EXPECT_TRUE(is_whole(next->finished()));
}

TEST_F(CacheTest, ADamagedChunkIsNeitherLoadedNorPublished) {
  const auto ours = shard();
  ASSERT_TRUE(store(ours, 0) && store(ours, 1));
  overwrite(ours->entry()->folder() / "part", 100);
  EXPECT_EQ(shard()->load(0, 0), nullptr);
  ours->publish_or_release(false);
  EXPECT_EQ(ours->find_finished(), nullptr);
  EXPECT_EQ(ours->stored_bytes(), content.size() / 2);

  ASSERT_TRUE(store(ours, 0));
  ours->publish_or_release(false);
  EXPECT_TRUE(is_whole(ours->finished()));
  overwrite(ours->finished()->file().path(), 100);
  FinishedShard::seal(ours->finished()->file());  // Silent corruption leaves the seal as it was.
  EXPECT_EQ(ours->load(0, 0), nullptr);
  EXPECT_EQ(ours->find_finished(), nullptr);
}

TEST_F(CacheTest, AFailedWriteHandsTheEntryToOthers) {
  const auto ours = shard(), theirs = shard();
  ASSERT_TRUE(store(ours, 0));
  const bool stored = [&] {
    const FullDisk full;
    return store(ours, 1);
  }();
  EXPECT_FALSE(stored);
  EXPECT_EQ(ours->state(), State::Reading);
  EXPECT_EQ(ours->load(1, 0), nullptr);
  EXPECT_EQ(theirs->claim(), Claim::Writing);
}

TEST_F(CacheTest, OnlyAnEntryThatNobodyHoldsIsEvicted) {
  constexpr uint64_t kRoomForOne = 3 * kMiB / 2;
  auto first = shard(kRoomForOne);
  ASSERT_TRUE(store(first, 0));
  const Path entry = first->entry()->folder();
  file = file_of(computed_copy(zero_data(kMiB)));
  EXPECT_EQ(shard(kRoomForOne)->claim(), Claim::NoRoom);
  EXPECT_TRUE(std::filesystem::exists(entry));
  first = nullptr;
  EXPECT_EQ(shard(kRoomForOne)->claim(), Claim::Writing);
  EXPECT_FALSE(std::filesystem::exists(entry));
}

TEST_F(CacheTest, AReaderCreatesNothing) {
  EXPECT_EQ(CachedShard(*process(), file).load(0, 0), nullptr);
  EXPECT_TRUE(std::filesystem::is_empty(folder.path));
}

class UncheckedDownload final : public SourceFile {
 public:
  explicit UncheckedDownload(uint8_t id)
      : SourceFile({.size = kLeastStoredReductionBytes}), id_{id} {}

  void read(uint64_t /*offset*/, Bytes /*out*/) const override {}
  std::optional<Download> download() const override { return Download{id_, false}; }

 private:
  Digest id_;
};

TEST_F(CacheTest, AReductionIsFoundByItsDigestUnlessDamagedOrOfAnotherDownload) {
  const auto is_computed = [&](uint8_t download, Purpose use = Purpose::Mount) {
    Answer answer;
    const auto reduction = std::make_shared<PartOrder>(
        whole_file_data(std::make_shared<UncheckedDownload>(download)), 4);
    Engine engine(process(), 2, use);
    engine.scheduler.schedule(reduction_work(engine, *reduction), Urgency::Demand,
                              Scheduler::kNoDeadline, answer.result());
    EXPECT_EQ(soon(answer), "");
    EXPECT_THAT(reduction->order(), testing::ElementsAre(0, 1, 2, 3));
    settle(engine.writes.workers());
    return engine.reductions_computed == 1;
  };
  EXPECT_TRUE(is_computed(1, Purpose::Read));
  EXPECT_TRUE(is_computed(1));
  EXPECT_FALSE(is_computed(1));
  EXPECT_TRUE(is_computed(2));

  const std::vector<CacheItem> items = process()->list().items;
  ASSERT_EQ(items.size(), 1);
  for (const auto& stored :
       std::filesystem::directory_iterator(folder.path / "v1" / to_hex(items[0].key)))
    if (stored.path().filename() != kEntryRecordFile) overwrite(stored, 20);
  EXPECT_TRUE(is_computed(1));
  EXPECT_EQ(process(0)->prune().size(), 1);
}

TEST(Lru, DropsWhatWasUsedLongestAgo) {
  Lru<int, int> recent(5 * kMiB / 2);
  for (const int key : {1, 2}) recent.insert(key, std::make_shared<int>(key), kMiB);
  EXPECT_NE(recent.find(1), nullptr);
  recent.insert(3, std::make_shared<int>(3), kMiB);
  EXPECT_EQ(recent.find(2), nullptr);
  EXPECT_NE(recent.find(1), nullptr);
  recent.insert(4, std::make_shared<int>(4), kGiB);
  EXPECT_EQ(recent.find(1), nullptr);
  EXPECT_NE(recent.find(4), nullptr);
}

}  // namespace
}  // namespace graftfs
