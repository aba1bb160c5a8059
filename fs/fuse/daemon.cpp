#include "fs/fuse/daemon.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "fs/fuse/control.h"
#include "fs/fuse/mount_table.h"
#include "fs/fuse/processes.h"
#include "fs/fuse/session.h"

namespace graftfs {
namespace {

// Reading a header reads ahead into the tensors, which must stay a small part of a computed file.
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

// Calls `action` ten times a second until it is destroyed.
std::jthread keep_calling(std::function<void()> action) {
  return std::jthread([action = std::move(action)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    while (!never.wait_for(lock, stop, std::chrono::milliseconds(100),
                           [&] { return stop.stop_requested(); })) {
      try {
        action();
      } catch (const std::exception& error) {
        spdlog::error("{}", error.what());
      }
    }
  });
}

}  // namespace

struct Daemon::State {
  State(Plan plan, DaemonOptions given) : options(std::move(given)) {
    const uint64_t readahead = readahead_for(plan);
    show(std::move(plan));
    session.emplace(options.folder, options.mount, operations, options.on_unmount);
    device = session->mount().device();
    if (session->mount().set_readahead(readahead)) engine.readahead = readahead;
    if (const std::string& why = operations.passthrough.why_off(); !why.empty())
      spdlog::debug("no kernel passthrough: {}", why);
    interrupter = keep_calling([this] { operations.waiting_reads.release_interrupted(); });
    swapper = keep_calling([this] { swap_idle(); });
  }

  ~State() {
    interrupter = {};
    // Before anything that may take long, so that no reader waits for it.
    session.reset();
    engine.stop();
  }

  void show(Plan plan) {
    generations.offer(std::move(plan.views));
    swap_idle();
  }

  void swap_idle() {
    generations.swap_idle([&](const ServedView& view) {
      return is_file_mapped(device, [&](uint64_t number) {
        return ServedView::generation_of(number) == view.generation();
      });
    });
  }

  DaemonOptions options;
  std::atomic<dev_t> device = 0;
  Engine engine{options.cache, options.threads};
  Generations generations{engine, options.symlinks, options.mount.settle};
  Reloader reloader{[this] { show(options.plan_again()); }};
  Operations operations{{options.folder, options.mount, engine, generations, reloader}};
  std::optional<Session> session;
  // Two threads, since reading a process's mappings can wait for the very read it is stuck in.
  std::jthread interrupter, swapper;
};

Daemon::Daemon(Plan plan, DaemonOptions options)
    : state_(std::make_unique<State>(std::move(plan), std::move(options))) {}

Daemon::~Daemon() = default;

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
