#include "tests/fs/fixtures.h"

namespace graftfs {
namespace {

using testing::Pair;

// The cores and MiB that a host of 64 cores and 1 TiB is left with.
std::pair<unsigned, uint64_t> within(std::string_view groups,
                                     const std::map<Path, std::string>& files) {
  const TemporaryFolder root;
  const auto write = [&](const Path& path, std::string_view text) {
    std::filesystem::create_directories((root.path / path).parent_path());
    replace_file(root.path / path, text);
  };
  write("proc/self/cgroup", groups);
  for (const auto& [path, text] : files) write("sys/fs/cgroup" / path, text + "\n");
  const Machine machine = Machine{64, 1024 * kGiB}.within_cgroups(root.path);
  return {machine.cores, machine.memory / kMiB};
}

TEST(Machine, TakesTheLowestLimitOfItsCgroupAndThoseAbove) {
  EXPECT_THAT(within("0::/pods/one:two\n", {{"pods/cpu.max", "250000 100000"},
                                            {"pods/memory.max", "8589934592"},
                                            {"pods/one:two/cpu.max", "max 100000"},
                                            {"pods/one:two/memory.max", "max"},
                                            {"pods/one:two/memory.high", "1073741824"},
                                            {"pods/other/memory.max", "1048576"}}),
              Pair(3, 1024));
}

TEST(Machine, ReadsVersionOneInAContainerThatSeesItsCgroupAtTheTop) {
  EXPECT_THAT(within("5:pids:/docker/a\n4:cpu,cpuacct:/docker/a\n3:memory:/docker/a\n0::/\n",
                     {{"cpu,cpuacct/cpu.cfs_quota_us", "50000"},
                      {"cpu,cpuacct/cpu.cfs_period_us", "100000"},
                      {"memory/memory.limit_in_bytes", "536870912"}}),
              Pair(1, 512));
}

TEST(Machine, WithoutLimitsIsTheHost) {
  EXPECT_THAT(
      within("2:cpu:/\n1:memory:/\n", {{"cpu/cpu.cfs_quota_us", "-1"},
                                       {"cpu/cpu.cfs_period_us", "100000"},
                                       {"memory/memory.limit_in_bytes", "9223372036854771712"}}),
      Pair(64, 1024 * 1024));
  EXPECT_THAT(within("", {}), Pair(64, 1024 * 1024));
}

TEST(Budget, GrowsWithTheCoresAndStaysWithinTheMemory) {
  for (const unsigned cores : {1, 2, 16, 200, 1000}) {
    for (const uint64_t memory : {512 * kMiB, 8 * kGiB, 2048 * kGiB}) {
      const Budget budget({cores, memory});
      EXPECT_LE(budget.unread_piece_bytes + budget.read_piece_bytes + budget.backlog_bytes +
                    budget.band_bytes + budget.permute_input_bytes,
                memory / 2);
      EXPECT_LT(budget.prefetch_bytes, budget.unread_piece_bytes);
      EXPECT_LE(budget.background_requests, UINT16_MAX);
      if (memory < 2048 * kGiB) continue;
      EXPECT_EQ(budget.threads, std::min(cores, Budget::kMostThreads));
      EXPECT_GE(budget.prefetch_bytes, budget.threads * 16 * kMiB);
    }
  }
  EXPECT_EQ(Budget({200, 512 * kMiB}).threads, 4);
}

TEST(PieceMemory, AFastReaderTakesNothingFromASlowOne) {
  const Budget budget({2, 16 * kGiB});
  PieceMemory memory(budget);
  const Piece piece = std::make_shared<Buffer>(kMiB);
  memory.add({0, 0}, piece);
  memory.note_served({0, 0}, kMiB - 1);
  for (size_t number = 0; number < 1000; ++number) {
    memory.add({1, number}, piece);
    memory.note_served({1, number}, kMiB);
  }
  EXPECT_NE(memory.find({0, 0}), nullptr);
  EXPECT_NE(memory.find({1, 999}), nullptr);
  EXPECT_EQ(memory.find({1, 0}), nullptr);

  const Moment now = Moment::clock::now();
  for (uint64_t rank = 0; rank < 8; ++rank) memory.note_reader(rank, now);
  EXPECT_EQ(memory.prefetch_share(), budget.prefetch_bytes / 8);
  memory.note_reader(0, now + 10s);
  EXPECT_EQ(memory.prefetch_share(), budget.prefetch_bytes);
}

}  // namespace
}  // namespace graftfs
