#include "fs/engine/warmer.h"

#include <latch>
#include <sstream>

#include "tests/fs/fixtures.h"

namespace graftfs {
namespace {

using testing::ElementsAre;

TEST(SpareCores, OnlyTheCoresOfTheProcessCount) {
  SpareCores::Affinity affinity{};
  for (const int core : {0, 2}) CPU_SET_S(core, sizeof affinity, affinity.data());
  const auto read = [&](bool outranks_nice) {
    std::istringstream stat(
        "cpu  9 9 9 9 9 9 9 0\ncpu0 1 2 4 8 16 32 64 5\ncpu1 9 9 9 9 9 9 9 0\n"
        "cpu2 0 0 0 100 0 0 0 0\nintr 5\n");
    const SpareCores::Sample sample = SpareCores::read(stat, affinity, outranks_nice);
    return std::vector<double>{static_cast<double>(sample.cores), sample.all, sample.unclaimed};
  };
  EXPECT_THAT(read(false), ElementsAre(2, 227, 124));
  EXPECT_THAT(read(true), ElementsAre(2, 227, 126));
}

TEST(SpareCores, WhatOthersWantIsLeftToThem) {
  const auto spare = [](unsigned cores, double idle, double own, unsigned allowed) {
    return SpareCores::between({cores}, {cores, 100.0 * cores, idle, own}, allowed);
  };
  EXPECT_EQ(spare(2, 100, 100, 2), 2);
  EXPECT_EQ(spare(2, 0, 90, 2), 1);
  EXPECT_EQ(spare(2, 0, 133, 2), 1);  // Two threads of ours beside one.
  EXPECT_EQ(spare(2, 0, 67, 2), 0);   // One beside two.
  EXPECT_EQ(spare(64, 6000, 0, 4), 2);
  EXPECT_EQ(SpareCores::between({8}, {8}, 8), 4);
}

TEST(Workers, SpareWorkComesLastAndLeavesThreadsFree) {
  std::latch started(1), release(1);
  std::vector<std::string> order;  // Of the one thread that is not held.
  Answer last;
  Workers workers("test", 2, 2, Workers::Tasks::Compute);
  workers.submit(Urgency::Spare, [&] {
    started.count_down();
    release.wait();
  });
  started.wait();
  workers.set_paused(true);
  workers.submit(Urgency::Spare, [&] { last.give("ran"); });
  Answer prefetched;
  workers.submit(Urgency::Prefetch, [&] { prefetched.give(order.emplace_back("prefetch")); });
  workers.submit(Urgency::Demand, [&] { order.emplace_back("demand"); });
  workers.set_paused(false);
  soon(prefetched);
  EXPECT_THAT(order, ElementsAre("demand", "prefetch"));
  std::future<std::string> second = last.get_future();
  EXPECT_EQ(second.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  workers.set_spare_threads(2);
  EXPECT_EQ(second.wait_for(60s), std::future_status::ready);
  release.count_down();
}

struct Warmed : testing::Test {
  // Eight chunks of two passes each.
  static constexpr uint64_t kBytes = 4 * kMiB;

  std::shared_ptr<FileReader> counted_file(Engine& engine, const std::function<void()>& on_pass) {
    return reader_of(engine, file_of(computed_copy(inline_data(pattern(kBytes), 0444), [=, this] {
                       ++passes;
                       on_pass();
                     })));
  }

  static void wait_until_finished(const FileReader& reader) {
    const Moment deadline = Moment::clock::now() + 60s;
    while (!reader.whole_in_cache() && Moment::clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    ASSERT_TRUE(reader.whole_in_cache());
  }

  TemporaryFolder folder;
  const std::shared_ptr<Cache> cache = std::make_shared<Cache>(folder.path, kGiB);
  std::atomic<int> passes = 0;
};

TEST_F(Warmed, AReaderOvertakesItAndNothingIsComputedTwice) {
  std::latch started(1), release(1);
  Engine engine(cache, 2);
  std::atomic<bool> is_first = true;
  const auto reader = counted_file(engine, [&] {
    if (!is_first.exchange(false)) return;
    started.count_down();
    release.wait();
  });
  Warmer warmer(engine, [] { return 1; });
  warmer.fill({reader});
  started.wait();
  const uint64_t size = reader->file().size;
  EXPECT_EQ(read_through(*reader, size - 100, 100), pattern(kBytes).substr(kBytes - 100));
  EXPECT_EQ(passes, 3);
  release.count_down();
  wait_until_finished(*reader);
  EXPECT_EQ(passes, 16);
  EXPECT_TRUE(read_through(*reader, size - kBytes, kBytes) == pattern(kBytes));
}

TEST_F(Warmed, NothingStartsWhileAReaderReads) {
  Engine engine(cache, 2);
  const auto reader = counted_file(engine, [] {});
  read_through(*reader, 0, 1);
  ASSERT_NE(engine.last_read.load(), Moment());
  engine.last_read = Moment::clock::now() + 600s;  // As if the reads went on.
  std::latch looked(1);
  std::atomic<int> looks = 0;
  Warmer warmer(engine, [&] {
    if (++looks == 3) looked.count_down();
    return 2;
  });
  warmer.fill({reader});
  looked.wait();
  EXPECT_EQ(passes, 0);
  engine.last_read = Moment();
  wait_until_finished(*reader);
}

TEST_F(Warmed, WithNoCoreToSpareItLeavesTheFileToAnotherProcess) {
  Engine engine(cache, 2);
  const auto reader = counted_file(engine, [] {});
  const auto other = std::make_shared<Cache>(folder.path, kGiB);
  auto held = other->entry(reader->cached().key(), "computed", "file");
  std::latch looked(1);
  std::atomic<int> looks = 0;
  Warmer warmer(engine, [&] {
    if (++looks == 4) looked.count_down();
    return 0;
  });
  warmer.fill({reader});
  looked.wait();
  EXPECT_EQ(passes, 0);
  held = nullptr;
  wait_until_finished(*reader);
}

}  // namespace
}  // namespace graftfs
