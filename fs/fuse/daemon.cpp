#include "fs/fuse/daemon.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "base/threads.h"
#include "fs/fuse/control.h"
#include "fs/fuse/mount_table.h"
#include "fs/fuse/processes.h"
#include "fs/fuse/session.h"
#include "overlay/source/local/file_system.h"

namespace graftfs {
namespace {

constexpr auto kFlushTimeout = std::chrono::seconds(20);
constexpr auto kThreadTimeout = std::chrono::milliseconds(300);

// Reading a header reads ahead into the tensors, which must stay a small part of a computed file.
// More than 4 MiB loads no faster, and makes every look at a header cost more.
uint64_t readahead_for(const Plan& plan) {
  constexpr uint64_t kLeast = 128 * kKiB, kMost = 4 * kMiB, kShare = 32;
  uint64_t bytes = 0, files = 0;
  for (const ViewFilePtr& file : all_files(plan)) {
    if (!file->computed()) continue;
    bytes += file->size;
    ++files;
  }
  return files == 0 ? kMost : std::clamp(std::bit_floor(bytes / files / kShare), kLeast, kMost);
}

// Only whole sources and the cache's files are ever passed through.
bool has_stacked_backing(const Plan& plan, const Cache& cache) {
  std::set<dev_t> seen;
  for (const ViewFilePtr& file : all_files(plan)) {
    const SourceFile* source = file->whole_source();
    if (source != nullptr && !source->is_download() && source->local() != nullptr &&
        seen.insert(source->facts().device).second && FileSystem::of(*source->local()).is_stacked)
      return true;
  }
  return !cache.is_off() && FileSystem::at(cache.root()).is_stacked;
}

}  // namespace

struct Daemon::State {
  State(Plan plan, DaemonOptions given)
      : options(std::move(given)),
        readahead(readahead_for(plan)),
        reloader(
            generations, plan.basis, options.make_plan, [this] { swap_due(); },
            options.mount.settle, options.watch),
        operations({options.folder, options.mount, engine, generations, reloader,
                    has_stacked_backing(plan, *options.cache)}) {
    generations.offer(std::move(plan.views), Generations::Others::Remove);
    swap_due();
  }

  void mount() {
    session.emplace(options.folder, options.mount, operations, options.on_unmount);
    device = session->mount().device();
    if (session->mount().set_readahead(readahead)) engine.readahead = readahead;
    if (const std::string& why = operations.passthrough.why_off(); !why.empty())
      spdlog::debug("no kernel passthrough: {}", why);
    clock = keep_calling("graftfs-clock", std::chrono::milliseconds(100), [this] { tick(); });
  }

  // Nothing here waits, since deadlines and killed readers depend on it.
  void tick() {
    operations.pending.release_interrupted();
    engine.tick();
    reloader.tick();
    if (!swapper.is_idle()) return;
    swapper.submit(Urgency::Demand, [this] {
      operations.adviser.keep_helper();
      swap_due();
    });
  }

  void swap_due() {
    generations.swap_due(
        [&](const std::set<uint64_t>& serials) { return processes_mapping(device, serials); });
  }

  // False if a thread is still at work, and so may use any of this.
  bool stop() {
    clock = {};
    // Before anything that may take long, so that no reader waits for it.
    if (session) session->end();
    reloader.workers().stop();
    swapper.stop();
    const bool has_engine_stopped = engine.stop(kFlushTimeout);
    const Moment deadline = Moment::clock::now() + kThreadTimeout;
    return has_engine_stopped && reloader.workers().wait_until_idle(deadline) &&
           swapper.wait_until_idle(deadline);
  }

  DaemonOptions options;
  uint64_t readahead;
  std::atomic<dev_t> device = 0;
  std::optional<Session> session;  // Outlives the engine's threads.
  Engine engine{options.cache, options.threads};
  Generations generations{engine, options.symlinks, options.mount.settle};
  Reloader reloader;
  Operations operations;
  // Reading a process's mappings can wait for the very read that it is stuck in.
  Workers swapper{"graftfs-swap", 1, 1};
  std::jthread clock;
};

Daemon::Daemon(Plan plan, DaemonOptions options)
    : state_(std::make_unique<State>(std::move(plan), std::move(options))) {
  try {
    state_->mount();
  } catch (...) {
    stop();
    throw;
  }
}

Daemon::~Daemon() { stop(); }

// A download or a system call cannot be cut short, so the process ends around it. All that it may
// be writing is made to survive a crash.
void Daemon::stop() {
  if (state_->stop()) return;
  spdlog::debug("ending with a thread still at work");
  std::ignore = state_.release();
  ::on_exit([](int status, void* /*argument*/) { ::_exit(status); }, nullptr);
}

void Daemon::request_reload() { state_->reloader.request(); }

void prepare_mount_point(const Path& folder) {
  while (is_dead_mount(folder)) {
    spdlog::info("{}: clearing a mount whose daemon has died", folder.native());
    unmount(folder, Unmounting::Detach);
  }
  if (const auto entry = find_mount(folder); entry && entry->type == kMountType)
    fail("{}: a graftfs is already mounted there; unmount or reload it", folder.native());
  struct stat status {};
  if (::stat(folder.c_str(), &status) != 0) fail_errno(folder, "mount on");
  if (!S_ISDIR(status.st_mode)) fail("{}: the mount point is not a folder", folder.native());
}

}  // namespace graftfs
