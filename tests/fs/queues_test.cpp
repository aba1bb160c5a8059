// Whichever disk throws or never returns, every caller is answered, and only once.

#include <gmock/gmock.h>

#include <latch>

#include "tests/fs/fixtures.h"

namespace graftfs {
namespace {

TEST(IoQueue, ADeadlineCountsWhileATaskIsQueued) {
  std::latch release(1);
  Answer stuck, queued, later;
  bool has_run = false;
  IoQueue queue("test", 1);
  const Moment start = Moment::clock::now();
  queue.run(
      Urgency::Demand, [&] { release.wait(); }, stuck.then());
  queue.run(Urgency::Demand, [&] { has_run = true; }, queued.then(), {{start + 100s, "late"}});
  queue.run(Urgency::Demand, [] { fail("thrown"); }, later.then(), {{start + 200s, "late"}});
  queue.expire(start + 150s);
  release.count_down();
  EXPECT_EQ(soon(queued), "late");
  EXPECT_EQ(soon(stuck), "");
  EXPECT_EQ(soon(later), "thrown");
  EXPECT_FALSE(has_run);
}

TEST(IoQueue, AStalledDiskIsPassedOverUntilItAnswers) {
  std::latch started(1), release(1);
  Answer stuck, meanwhile, afterwards;
  IoQueue queue("test", 4, 2s);
  const auto stall = [&] {
    started.count_down();
    release.wait();
  };
  queue.run(Urgency::Demand, stall, stuck.then());
  started.wait();
  queue.expire(Moment::clock::now() + 3s);
  queue.run(
      Urgency::Demand, [] {}, meanwhile.then());
  release.count_down();
  EXPECT_NE(soon(stuck), "");
  EXPECT_NE(soon(meanwhile), "");
  ASSERT_TRUE(queue.workers().wait_until_idle(Moment::clock::now() + 60s));
  queue.run(
      Urgency::Demand, [] {}, afterwards.then());
  EXPECT_EQ(soon(afterwards), "");
}

TEST(Workers, StuckPrefetchesLeaveThreadsForDemand) {
  std::latch release(1);
  Answer demand;
  Workers workers("test", 1, 4);
  for (int i = 0; i < 10; ++i) workers.submit(Urgency::Prefetch, [&] { release.wait(); });
  workers.submit(Urgency::Demand, [&] { demand.set_value("ran"); });
  EXPECT_EQ(soon(demand), "ran");
  release.count_down();
}

TEST(WriteBehind, ASlowDiskPausesComputeBrieflyAndGetsItsWritesLater) {
  std::latch release(1);
  Answer computed;
  int redone = 0;
  Workers compute("test", 1, 1);
  WriteBehind writes(compute);
  EXPECT_TRUE(
      writes.submit(&redone, {WriteBehind::kBacklogBytes + 1, [&] { release.wait(); }, [] {}}));
  compute.submit(Urgency::Demand, [&] { computed.set_value("ran"); });
  EXPECT_FALSE(compute.wait_until_idle(Moment::clock::now() + std::chrono::milliseconds(50)));

  writes.tick(Moment::clock::now() + WriteBehind::kLongestPause);
  EXPECT_EQ(soon(computed), "ran");
  EXPECT_FALSE(writes.submit(&redone, {1, [] { ADD_FAILURE(); }, [&] { ++redone; }}));
  writes.tick(Moment::clock::now());
  EXPECT_EQ(redone, 0);

  release.count_down();
  for (Workers* workers : {&compute, &writes.workers()})
    ASSERT_TRUE(workers->wait_until_idle(Moment::clock::now() + 60s));
  writes.tick(Moment::clock::now());
  EXPECT_EQ(redone, 1);
}

}  // namespace
}  // namespace graftfs
