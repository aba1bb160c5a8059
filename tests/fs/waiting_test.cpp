// Whatever throws or never returns, every caller is answered, and only once.

#include <gmock/gmock.h>

#include <future>
#include <latch>

#include "fs/engine/file_reader.h"

namespace graftfs {
namespace {

using std::chrono_literals::operator""s;

template <typename T>
T soon(std::promise<T>& promise) {
  std::future<T> future = promise.get_future();
  if (future.wait_for(60s) != std::future_status::ready) fail("no answer");
  return future.get();
}

// A second answer throws.
struct Answer : std::promise<std::string> {
  IoQueue::Then then() {
    return [this](const std::string& error) { set_value(error); };
  }
};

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

// Sixteen bytes of 'x', whose nth use of any kind throws.
class FaultyData final : public Data {
 public:
  FaultyData() : Data({.size = 16}) {}

  void read(uint64_t /*offset*/, Bytes out) const override {
    use();
    std::ranges::fill(out, std::byte{'x'});
  }
  void collect(uint64_t /*offset*/, uint64_t /*length*/, Needs& /*needs*/) const override { use(); }
  std::string origin() const override { return "faulty"; }

  mutable std::atomic<int> uses_left = -1;

 private:
  void use() const {
    if (uses_left-- == 0) throw std::bad_alloc();
  }
};

struct TextReply final : Reply, Answer {
  void send(std::span<const ConstBytes> parts) override {
    set_value(std::string(text_of(parts[0])));
  }
  void send_piped(const File& /*pipe*/, uint64_t /*length*/) override { set_value("piped"); }
  void fail() override { set_value("failed"); }
};

ViewFilePtr file_computed_from(const DataPtr& input) {
  const auto reduction = std::make_shared<Reduction>(
      "test", std::vector{input}, input->size(),
      [](const std::vector<DataPtr>& inputs, Bytes value) { inputs[0]->read(0, value); });
  const auto copy = [](const Pass& pass) {
    std::ranges::copy(pass.in[0], pass.out[0].begin());
    return true;
  };
  const DataPtr output =
      make_job({"copy", "test", 1, {{input, 16}}, {{16, 16}}, copy, {reduction}}).front();
  return tensor_file("file", "header", {{"t", Tensor(Dtype::U8, {16}, output)}});
}

TEST(ComputedReader, AnExceptionAtAnyStageFailsTheReadAndNotTheNext) {
  Engine engine(std::make_shared<Cache>("", 0), 2);
  int failures = 0;
  for (bool has_thrown = true; has_thrown; failures += has_thrown ? 1 : 0) {
    const auto input = std::make_shared<FaultyData>();
    const auto reader = FileReader::create(
        {engine, file_computed_from(input), std::make_shared<ReadStats>(), "file", false});
    const auto read = [&] {
      const auto reply = std::make_shared<TextReply>();
      reader->read(reader->file().data_start, 16, reply);
      return soon(*reply);
    };
    reader->sources();
    input->uses_left = failures;
    const std::string first = read();
    has_thrown = input->uses_left.exchange(-1) < 0;
    EXPECT_EQ(first, has_thrown ? "failed" : std::string(16, 'x')) << failures;
    EXPECT_EQ(read(), std::string(16, 'x')) << failures;
  }
  // In loading sources, in the reduction and in the job.
  EXPECT_GE(failures, 4);
}

}  // namespace
}  // namespace graftfs
