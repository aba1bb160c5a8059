#include "fs/fuse/adviser.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <csignal>
#include <utility>

#include "base/log.h"
#include "base/parallel.h"

namespace graftfs {
namespace {

constexpr uint64_t kBlockBytes = 4 * kMiB;
// We see no read that the page cache answers. So the start of each block is left out, and the
// loader's read of it tells us how far it has come.
constexpr uint64_t kTripwireBytes = 128 * kKiB;
// Advising further ahead is no faster.
constexpr size_t kFewestBlocksInARow = 2, kMostBlocksAhead = 8;

struct Advice {
  uint64_t offset, end;
  uint64_t step;  // The kernel takes no more at once than its readahead.
  std::array<char, PATH_MAX> path;
};

// The file is opened anew each time, so that it never holds up an unmount or a reload for long.
void pass_advice_on() {
  for (Advice advice{}; ::recv(STDIN_FILENO, &advice, sizeof advice, 0) > 0; advice = {}) {
    const int fd = ::open(advice.path.data(), O_RDONLY | O_NONBLOCK);
    if (fd < 0) continue;  // Its loader has left it, or a reload has removed it.
    const File file = File::adopt(fd, kAdviserName);
    for (; advice.offset < advice.end; advice.offset += advice.step) {
      ::posix_fadvise(file.fd(), static_cast<off_t>(advice.offset),
                      static_cast<off_t>(std::min(advice.step, advice.end - advice.offset)),
                      POSIX_FADV_WILLNEED);
    }
  }
}

}  // namespace

// Without a helper, loads are only slower, so nothing here fails.
Adviser::Adviser(const Path& folder, Engine& engine) : folder_(folder), engine_(engine) {
  try {
    std::tie(socket_, helper_socket_) = socket_pair(SOCK_SEQPACKET, kAdviserName);
  } catch (const Error& error) {
    logger().debug("{}", error.what());
  }
}

Adviser::~Adviser() {
  if (helper_ == 0) return;
  ::kill(helper_, SIGKILL);
  ::waitpid(helper_, nullptr, 0);
}

// A helper that keeps dying is started less and less often.
void Adviser::keep_helper() {
  using std::chrono::milliseconds;
  const std::lock_guard lock(mutex_);
  if (helper_ != 0 && ::waitpid(helper_, nullptr, WNOHANG) != 0) helper_ = 0;
  if (helper_ != 0 || !is_wanted_ || !socket_ || Moment::clock::now() < next_start_) return;
  next_start_ = Moment::clock::now() + pause_;
  pause_ = std::min<milliseconds>(2 * pause_ + milliseconds(100), std::chrono::minutes(1));
  start_helper();
}

void Adviser::start_helper() {
  std::string name(kAdviserName);
  const std::array<char*, 2> argv{name.data(), nullptr};
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, helper_socket_.fd(), STDIN_FILENO);
  ::posix_spawn_file_actions_addclosefrom_np(&actions, STDOUT_FILENO);
  if (pid_t helper = 0;
      ::posix_spawn(&helper, "/proc/self/exe", &actions, nullptr, argv.data(), environ) == 0)
    helper_ = helper;
  ::posix_spawn_file_actions_destroy(&actions);
}

bool Adviser::is_being_read(const ServedFile& file) {
  const std::lock_guard lock(blocks_mutex_);
  return blocks_.contains(&file);
}

void Adviser::note_last_close(const ServedFile& file) {
  const std::lock_guard lock(blocks_mutex_);
  blocks_.erase(&file);
}

std::vector<size_t> Adviser::blocks_to_advise(const ServedFile& file, size_t block) {
  // The computed piece at each tripwire waits in memory for its reader.
  const uint64_t reach = file.reader->file().computed()
                             ? engine_.pieces.prefetch_share() / kBlockBytes
                             : kMostBlocksAhead;
  const std::lock_guard lock(blocks_mutex_);
  std::vector<Block>& blocks = blocks_[&file];
  blocks.resize(ceil_div(file.reader->file().size, kBlockBytes));
  if (block >= blocks.size()) return {};
  blocks[block].read = true;
  size_t in_a_row = 1;
  while (in_a_row < std::min(block + 1, kMostBlocksAhead) && blocks[block - in_a_row].read)
    ++in_a_row;
  std::vector<size_t> fresh;
  if (in_a_row < kFewestBlocksInARow) return fresh;
  const size_t end = std::min(blocks.size(), block + 1 + std::clamp<size_t>(reach, 1, in_a_row));
  for (size_t next = block + 1; next < end; ++next)
    if (!std::exchange(blocks[next].advised, true) && !blocks[next].read) fresh.push_back(next);
  return fresh;
}

void Adviser::note_read(const ServedFile& file, uint64_t offset) {
  if (!file.reader->is_past_header(offset) || !file.reader->is_local()) return;
  // With this much readahead the workers are never idle, and the helper would only take their core.
  if (engine_.readahead >= kBlockBytes && file.reader->file().computed() &&
      !file.reader->cached().finished())
    return;
  for (const size_t block : blocks_to_advise(file, offset / kBlockBytes)) {
    if (!is_wanted_.exchange(true))
      engine_.background.submit(Urgency::Demand, [this] { keep_helper(); });
    Advice advice{block * kBlockBytes + kTripwireBytes,
                  (block + 1) * kBlockBytes,
                  std::min<uint64_t>(engine_.readahead, kMiB),
                  {}};
    const size_t length =
        (folder_ / file.reader->label()).native().copy(advice.path.data(), PATH_MAX - 1);
    ::send(socket_.fd(), &advice, offsetof(Advice, path) + length, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
}

int give_advice() {
  ::prctl(PR_SET_NAME, kAdviserName.data());
  const unsigned threads = Budget::own().advisers;
  parallel_for(threads, threads, [](size_t /*thread*/) { pass_advice_on(); });
  return 0;
}

}  // namespace graftfs
