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

class SlowCacheDisk : public testing::Test {
 protected:
  // One write fills the backlog and stalls, and three more are put off.
  SlowCacheDisk() {
    EXPECT_TRUE(writes.submit(this, {budget.backlog_bytes, [&] { release.wait(); }, redo}));
    for (int i = 0; i < 3; ++i)
      EXPECT_FALSE(writes.submit(this, {budget.backlog_bytes / 2, [] { ADD_FAILURE(); }, redo}));
  }

  const Budget budget{{2, 16 * kGiB}};
  std::latch release{1};
  std::atomic<int> written_later = 0;
  const WriteBehind::Redo redo = [this](const Workers::Task& done) {
    EXPECT_TRUE(writes.submit(this, {budget.backlog_bytes / 2, [&] { ++written_later; }, redo}));
    done();
  };
  Workers compute{"test", 1, 1};
  WriteBehind writes{budget, compute};
};

TEST_F(SlowCacheDisk, NeverHoldsComputeUpAndGetsItsWritesOnceTheLoadIsOver) {
  Answer computed;
  compute.submit(Urgency::Demand, [&] { computed.set_value("ran"); });
  EXPECT_EQ(soon(computed), "ran");
  settle(compute);
  const Moment later = Moment::clock::now() + WriteBehind::kQuietTime;
  writes.tick(later);
  release.count_down();
  settle(writes.workers());
  writes.tick(later - 100s);
  settle(writes.workers());
  EXPECT_EQ(written_later, 0);

  for (const int expected : {2, 3}) {
    writes.tick(later);
    settle(writes.workers());
    EXPECT_EQ(written_later, expected);
  }
}

TEST_F(SlowCacheDisk, GetsAllItsWritesAtTheEnd) {
  release.count_down();
  writes.catch_up(Moment::clock::now() + 60s);
  settle(writes.workers());
  EXPECT_EQ(written_later, 3);
}

}  // namespace
}  // namespace graftfs
