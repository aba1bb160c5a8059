#include <latch>
#include <numeric>

#include "fs/batch/batch.h"
#include "fs/engine/work.h"
#include "tests/fs/fixtures.h"

namespace graftfs {
namespace {

using testing::ElementsAre;

Pieces pieces_of(std::string_view text) {
  const auto piece = std::make_shared<Buffer>(text.size());
  std::ranges::copy(bytes_of(text), piece->bytes().begin());
  return {piece};
}

// Gives "computed", or "cached" if `on_load` is set. The test decides what happens on the way.
struct Scripted final : Work {
  Scripted() : Work({this, 0}) {}

  bool may_be_cached() const override {
    on_look_up();
    return on_load != nullptr;
  }
  std::optional<Pieces> load() override {
    on_load();
    return pieces_of("cached");
  }
  Needs needs() const override { return wanted; }
  Pieces compute() override {
    ++computed;
    on_compute();
    return pieces_of("computed");
  }
  void keep(const WorkResult& /*result*/, const Workers::Task& done) override { on_keep(done); }

  Needs wanted;
  std::function<void()> on_load, on_look_up = [] {}, on_compute = [] {};
  std::function<void(const Workers::Task&)> on_keep = [](const Workers::Task& done) { done(); };
  std::atomic<int> computed = 0;
};

// Lets a test stop a thread at one place, and know that it is there.
struct Gate {
  void pass() {
    if (!was_reached.exchange(true)) reached.count_down();
    opened.wait();
  }
  void open() { opened.count_down(); }

  std::atomic<bool> was_reached = false;
  std::latch reached{1}, opened{1};
};

// Each test declares its engine last, so that the threads end before what they use.
void demand(Engine& engine, const WorkPtr& work, Answer& answer,
            Moment arrival = Moment::clock::now()) {
  engine.scheduler.schedule(work, Urgency::Demand, arrival, answer.result());
}

void prefetch(Engine& engine, const WorkPtr& work) {
  engine.scheduler.schedule(work, Urgency::Prefetch, Moment::clock::now(), nullptr);
}

TEST(Scheduler, WorkIsDoneOnceForAllWhoComeBeforeItIsStored) {
  Gate gate;
  Answer first, computing, storing, afterwards;
  Workers::Task stored;
  const auto work = std::make_shared<Scripted>();
  work->on_compute = [&] { gate.pass(); };
  work->on_keep = [&](const Workers::Task& done) { stored = done; };
  Engine engine(no_cache(), 2);
  demand(engine, work, first);
  gate.reached.wait();
  demand(engine, work, computing);
  gate.open();
  EXPECT_EQ(soon(first), "computed");
  EXPECT_EQ(soon(computing), "computed");
  demand(engine, work, storing);
  EXPECT_EQ(soon(storing), "computed");
  EXPECT_EQ(work->computed, 1);

  stored();
  demand(engine, work, afterwards);
  EXPECT_EQ(soon(afterwards), "computed");
  EXPECT_EQ(work->computed, 2);
}

TEST(Scheduler, ADemandTakesAPrefetchAndItsReductionPastOtherPrefetches) {
  std::vector<std::string> order;  // Of the one compute thread.
  Answer answer;
  const auto reduction =
      std::make_shared<PartOrder>(zero_data(2), 2, [&](uint64_t) { order.emplace_back("part"); });
  const auto other = std::make_shared<Scripted>(), wanted = std::make_shared<Scripted>();
  other->on_compute = [&] { order.emplace_back("other"); };
  wanted->on_compute = [&] { order.emplace_back("wanted"); };
  wanted->wanted.reductions = {reduction.get()};
  Engine engine(no_cache(), 1);
  engine.compute.set_paused(true);
  prefetch(engine, other);
  prefetch(engine, wanted);
  demand(engine, wanted, answer);
  engine.compute.set_paused(false);
  EXPECT_EQ(soon(answer), "computed");
  settle(engine.compute);
  EXPECT_THAT(order, ElementsAre("part", "part", "wanted", "other"));
}

TEST(Scheduler, OfTwoTriesAtAStateOnlyTheFirstToEndGoesOn) {
  Answer answer;
  const auto work = std::make_shared<Scripted>();
  work->on_keep = [](const Workers::Task&) {};  // The second try finds it still being stored.
  Engine engine(no_cache(), 1);
  engine.compute.set_paused(true);
  prefetch(engine, work);
  demand(engine, work, answer);
  engine.compute.set_paused(false);
  EXPECT_EQ(soon(answer), "computed");
  settle(engine.compute);
  EXPECT_EQ(work->computed, 1);
}

TEST(Scheduler, APrefetchThatFailsDoesNotFailTheDemandBesideIt) {
  Gate gate;
  Answer answer;
  bool is_prefetch = true;
  const auto work = std::make_shared<Scripted>();
  work->on_load = [&] { gate.pass(); };
  Engine engine(no_cache(), 1);
  work->on_look_up = [&] {
    if (!std::exchange(is_prefetch, false)) return;
    demand(engine, work, answer);
    fail("the prefetch failed");
  };
  prefetch(engine, work);
  gate.open();
  EXPECT_EQ(soon(answer), "cached");
}

TEST(Scheduler, AFailureReachesEveryWaiterAndIsNotRemembered) {
  Answer first, second, later;
  const auto work = std::make_shared<Scripted>();
  work->on_compute = [once = true]() mutable {
    if (std::exchange(once, false)) fail("overflow");
  };
  Engine engine(no_cache(), 1);
  engine.compute.set_paused(true);
  demand(engine, work, first);
  demand(engine, work, second);
  engine.compute.set_paused(false);
  EXPECT_EQ(soon(first), "overflow");
  EXPECT_EQ(soon(second), "overflow");
  demand(engine, work, later);
  EXPECT_EQ(soon(later), "computed");
}

TEST(Scheduler, ACacheThatFailsOrStallsOnlyMeansComputing) {
  Gate gate;
  Answer hit, failing, stalling;
  const auto work = std::make_shared<Scripted>();
  Engine engine(no_cache(), 1);
  work->on_load = [] {};
  demand(engine, work, hit);
  EXPECT_EQ(soon(hit), "cached");
  work->on_load = [] { fail("unreadable"); };
  demand(engine, work, failing);
  EXPECT_EQ(soon(failing), "computed");

  work->on_load = [&] { gate.pass(); };
  demand(engine, work, stalling);
  gate.reached.wait();
  engine.cache_reads.expire(Moment::clock::now() + 2 * Engine::kCacheTimeout);
  EXPECT_EQ(soon(stalling), "computed");
  gate.open();  // Its late result must not be a second answer.
  settle(engine.cache_reads.workers());
}

class SlowDownload final : public SourceFile {
 public:
  static constexpr auto kDeadline = 1000s;

  SlowDownload() : SourceFile({.label = "remote", .size = 1}) {}

  void read(uint64_t /*offset*/, Bytes /*out*/) const override {}
  std::optional<std::chrono::seconds> lazy_deadline() const override { return kDeadline; }
  uint64_t missing_bytes(const Ranges& /*ranges*/) const override { return 1; }
  void fetch(ByteRange /*range*/) const override { gate.pass(); }

  mutable Gate gate;
};

TEST(Scheduler, AWaiterWhoCameLaterOutlivesTheFirstOnesDeadline) {
  for (const bool through_reduction : {false, true}) {
    Answer early, late;
    const auto source = std::make_shared<SlowDownload>();
    const auto reduction = std::make_shared<PartOrder>(whole_file_data(source), 1);
    const auto work = std::make_shared<Scripted>();
    work->wanted = through_reduction ? Needs{{}, {reduction.get()}} : Needs{{{source.get(), 0, 1}}};
    Engine engine(no_cache(), 1);
    demand(engine, work, early, Moment::clock::now() - 2 * SlowDownload::kDeadline);
    source->gate.reached.wait();
    demand(engine, work, late);
    engine.tick();
    EXPECT_THAT(soon(early), testing::HasSubstr("deadline"));
    source->gate.open();
    EXPECT_EQ(soon(late), "computed");
  }
}

TEST(Reductions, UseEveryThreadAndCombineInOrder) {
  constexpr uint64_t kThreads = 4, kParts = 100;
  std::latch all_at_once(kThreads);
  std::promise<bool> third_round;
  Answer answer;
  // The first part ends only after parts far behind it.
  const auto reduction = std::make_shared<PartOrder>(zero_data(kParts), kParts, [&](uint64_t part) {
    if (part < kThreads) all_at_once.arrive_and_wait();
    if (part == 2 * kThreads) third_round.set_value(true);
    if (part == 0) soon(third_round);
  });
  Engine engine(no_cache(), kThreads);
  demand(engine, reduction_work(engine, *reduction), answer);
  EXPECT_EQ(soon(answer), "");
  ASSERT_TRUE(reduction->ready());
  std::vector<float> in_order(kParts);
  std::iota(in_order.begin(), in_order.end(), 0);
  EXPECT_EQ(reduction->order(), in_order);
  EXPECT_EQ(PartOrder(zero_data(kParts), kParts).order(), in_order)
      << "on one thread, as in verify";
}

TEST(Reductions, OneWhoseInputNeedsAnotherWaitsWithoutAThread) {
  Answer answer;
  const auto inner = std::make_shared<PartOrder>(zero_data(8), 8);
  const auto check = [&] { EXPECT_TRUE(inner->ready()); };
  const auto outer = std::make_shared<PartOrder>(computed_copy(zero_data(4), check, {inner}), 4);
  Engine engine(no_cache(), 1);
  demand(engine, reduction_work(engine, *outer), answer);
  EXPECT_EQ(soon(answer), "");
  EXPECT_EQ(engine.reductions_computed, 2);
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

TEST(Scheduler, AnExceptionInAnyStateFailsTheReadAndNotTheNext) {
  Engine engine(no_cache(), 2);
  int failures = 0;
  for (bool has_thrown = true; has_thrown; failures += has_thrown ? 1 : 0) {
    const auto input = std::make_shared<FaultyData>();
    const auto reader = reader_of(
        engine, file_of(computed_copy(input, [] {}, {std::make_shared<PartOrder>(input, 1)})));
    const auto read = [&] { return read_through(*reader, reader->file().data_start, 16); };
    reader->sources();
    input->uses_left = failures;
    const std::string first = read();
    has_thrown = input->uses_left.exchange(-1) < 0;
    EXPECT_EQ(first, has_thrown ? "failed" : std::string(16, 'x')) << failures;
    EXPECT_EQ(read(), std::string(16, 'x')) << failures;
  }
  // In Waiting, Loading and Computing, of both the chunk and the reduction's part.
  EXPECT_GE(failures, 6);
}

TEST(Batch, TakesEachResultOnceAndAloneWithinItsWindow) {
  constexpr int kWindow = 6;
  std::vector<int> taken(2000);
  std::atomic<int> under_way = 0, taking = 0;
  Engine engine(no_cache(), 4);
  run_batch(
      engine, taken.size(), kWindow,
      [&](size_t) {
        EXPECT_LE(++under_way, kWindow);
        return std::make_shared<Scripted>();
      },
      [&](size_t index, const WorkResult&) {
        EXPECT_EQ(++taking, 1);
        ++taken[index];
        std::this_thread::yield();
        --taking;
        --under_way;
      });
  EXPECT_THAT(taken, testing::Each(1));
}

TEST(Batch, StopsAtAFailureAndThrowsThatOfTheLowestIndex) {
  Gate gate;
  size_t started = 0;
  Engine engine(no_cache(), 2);
  const auto work_of = [&](size_t index) {
    auto work = std::make_shared<Scripted>();
    if (index == 0) work->on_compute = [&] { gate.pass(); };
    ++started;
    return work;
  };
  const auto take = [&](size_t index, const WorkResult&) {
    if (index == 1) gate.open();
    fail("write {} failed", index);
  };
  EXPECT_THAT([&] { run_batch(engine, 100, 2, work_of, take); },
              testing::ThrowsMessage<Error>(testing::StrEq("write 0 failed")));
  EXPECT_EQ(started, 2);
}

}  // namespace
}  // namespace graftfs
