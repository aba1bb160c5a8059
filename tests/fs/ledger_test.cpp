#include "fs/tree/ledger.h"

#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <random>

#include "tests/fs/fixtures.h"

namespace graftfs {
namespace {

struct SharedPages {
  explicit SharedPages(size_t size)
      : bytes(static_cast<std::byte*>(
                  ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)),
              size) {}
  ~SharedPages() { ::munmap(bytes.data(), bytes.size()); }

  const Bytes bytes;
};

constexpr uint64_t kLedgerKeys = 8;

std::string filler_of(uint64_t step) {
  return std::string(step * 7919 % 9000, static_cast<char>('a' + step % 26));
}

// Step N puts "row/N", and then erases the row that is `kLedgerKeys` older.
[[noreturn]] void write_rows_for_ever(Bytes memory) {
  Ledger ledger(memory);
  const std::vector<uint64_t> rows = ledger.numbers("row/");
  for (uint64_t step = rows.empty() ? kLedgerKeys : std::ranges::max(rows);; ++step) {
    ledger.put(fmt::format("row/{}", step), filler_of(step));
    ledger.erase(fmt::format("row/{}", step - kLedgerKeys));
  }
}

// Returns the last row.
uint64_t expect_whole_rows(const Ledger& ledger) {
  const std::vector<uint64_t> rows = ledger.numbers("row/");
  if (rows.empty()) return 0;
  const auto [first, last] = std::ranges::minmax(rows);
  EXPECT_EQ(last - first + 1, rows.size());
  EXPECT_LE(rows.size(), kLedgerKeys + 1);
  EXPECT_GE(rows.size(), std::min(kLedgerKeys, last - kLedgerKeys + 1));
  for (const uint64_t row : rows) EXPECT_EQ(ledger.get(fmt::format("row/{}", row)), filler_of(row));
  return last;
}

TEST(Ledger, IsWholeWhileItIsWrittenAndWhereverItsWriterDies) {
  const SharedPages memory(kMiB);
  std::mt19937 random(20261231);
  uint64_t reached = 0;
  for (int round = 0; round < 100; ++round) {
    const pid_t writer = ::fork();
    ASSERT_GE(writer, 0);
    if (writer == 0) write_rows_for_ever(memory.bytes);
    for (const uint64_t goal = reached + 1 + random() % 40; reached < goal && !HasFailure();)
      reached = expect_whole_rows(*Ledger::copy_of(memory.bytes));
    ::kill(writer, SIGKILL);
    ::waitpid(writer, nullptr, 0);
    ASSERT_GE(expect_whole_rows(Ledger(memory.bytes)), reached);
  }
}

TEST(Ledger, RefusesWhatDoesNotFitAndStillTakesSmallRecords) {
  Ledger ledger(kMiB);
  ledger.put("large/1", std::string(300 * kKiB, 'x'));
  EXPECT_THROW(ledger.put("large/2", std::string(100 * kKiB, 'y')), Error);
  ledger.put("small", "not UTF-8: \xff");
  EXPECT_THAT(ledger.numbers("large/"), testing::ElementsAre(1));
  ledger.erase_below("large/");
  ledger.put("large/2", std::string(300 * kKiB, 'y'));
  EXPECT_TRUE(ledger.get("large/1").is_null());
  EXPECT_EQ(ledger.get("small"), "not UTF-8: \xff");
}

}  // namespace
}  // namespace graftfs
