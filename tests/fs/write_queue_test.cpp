#include "fs/engine/write_queue.h"

#include <gmock/gmock.h>

#include <atomic>
#include <thread>

#include "base/error.h"
#include "base/parallel.h"

namespace graftfs {
namespace {

TEST(WriteQueue, RunsEachWriteOnceAndAlone) {
  WriteQueue queue;
  std::vector<int> runs(2000);
  std::atomic<int> running = 0, overlaps = 0;
  parallel_for(runs.size(), 8, [&](size_t i) {
    // Some are larger than the whole backlog.
    queue.submit(i % 12 * kMiB, [&, i] {
      overlaps += running++;
      ++runs[i];
      std::this_thread::yield();
      --running;
    });
  });
  EXPECT_THAT(runs, testing::Each(1));
  EXPECT_EQ(overlaps, 0);
}

TEST(WriteQueue, AFailureReachesTheThreadThatWasWriting) {
  WriteQueue queue;
  const auto leave_a_failing_write = [&] {
    std::jthread([&] { queue.submit(1, [] { fail("the disk is full"); }); }).join();
  };
  EXPECT_THROW(queue.submit(1, leave_a_failing_write), Error);
  bool has_run = false;
  queue.submit(1, [&] { has_run = true; });
  EXPECT_TRUE(has_run);
}

}  // namespace
}  // namespace graftfs
