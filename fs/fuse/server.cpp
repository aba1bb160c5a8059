#include "fs/fuse/server.h"

#include <algorithm>

#include "base/log.h"
#include "base/threads.h"
#include "fs/engine/warmer.h"
#include "fs/fuse/kernel_mount.h"
#include "fs/fuse/processes.h"
#include "fs/fuse/session.h"
#include "overlay/source/local/file_system.h"
#include "overlay/source/remote/download.h"

namespace graftfs {
namespace {

constexpr auto kFlushTimeout = std::chrono::seconds(20);
constexpr auto kThreadTimeout = std::chrono::milliseconds(300);
// The kernel sends a successor what is not answered by then.
constexpr auto kLastAnswersTimeout = std::chrono::milliseconds(50);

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

struct Server::State {
  State(std::optional<Plan> plan, ServerOptions given, std::shared_ptr<KeeperLink> link)
      : options(std::move(given)),
        keeper(std::move(link)),
        operations({options.folder, options.mount, engine, generations, reloader, *keeper,
                    plan && has_stacked_backing(*plan, *options.cache)}) {
    if (plan) {
      readahead = readahead_for(*plan);
      generations.offer(std::move(plan->views), plan->basis, Generations::Others::Remove);
      reloader.start_from(std::move(plan->basis), std::move(plan->left_out));
      swap_due();
    } else {
      restored = generations.restore(options.make_plan, operations.handles.recorded_generations());
      reloader.start_from(std::move(restored.basis));
    }
  }

  void connect() {
    session.emplace(keeper->fetch(Message::kChannel, "/dev/fuse"), options.mount, operations,
                    keeper->ledger(), [this] { keeper->tell(Message::Kind::Unmounted); });
    keeper->header().can_resend = session->can_resend();
    if (const std::string& why = operations.passthrough.why_off(); !why.empty())
      logger().debug("no kernel passthrough: {}", why);
    if (is_first && set_readahead(keeper->header().device, readahead))
      keeper->ledger().put("readahead", readahead);
    if (const Json raised = keeper->ledger().get("readahead"); !raised.is_null())
      engine.readahead = raised.get<uint64_t>();
  }

  void start() {
    if (!is_first) take_over();
    note_serving();
    session->start_receivers();
    clock = keep_calling("graftfs-clock", std::chrono::milliseconds(100), [this] { tick(); });
    // A server that the keeper does not know to be ready has taken no request.
    keeper->tell_ready();
    keeper->allow_drops();
    if (!is_first) ++keeper->header().restarts;
    session->begin();
    warm();
  }

  // A view's files are in the order of their names, in which loaders read them.
  void warm() {
    const std::lock_guard lock(warming_mutex);
    const ServedViews views = generations.wanted();
    Warmer::Files files;
    if (options.warming == Warming::EveryView ||
        (options.warming == Warming::SoleView && views.size() == 1)) {
      for (const auto& [place, view] : views)
        for (const auto& file : view->files())
          if (file->reader->file().computed()) files.push_back(file->reader);
    }
    warmer.fill(std::move(files));
  }

  void take_over() {
    if (!restored.loss.empty()) logger().error("{}", restored.loss);
    const auto outage = Moment::clock::now().time_since_epoch() -
                        std::chrono::nanoseconds(keeper->header().served_until);
    for (const auto& [generation, view] : restored.by_generation) view->loaders().leave_out(outage);
    operations.resume(restored.by_generation);
    generations.erase_leftovers();
    for (const auto& [generation, view] : std::exchange(restored, {}).by_generation)
      check_downloads_of(view);
  }

  void note_serving() const {
    keeper->header().planning_time = generations.planning_time().count();
    keeper->header().served_until =
        std::chrono::nanoseconds(Moment::clock::now().time_since_epoch()).count();
  }

  // The cache may have lost the note that they passed their hashes.
  void check_downloads_of(const ServedViewPtr& view) {
    engine.network.run(
        Urgency::Prefetch,
        [view] {
          for (const auto& file : view->files()) check_hub_files(file->reader->sources());
        },
        [](const std::string& error) {
          if (!error.empty()) logger().error("{}", error);
        });
  }

  // Nothing here waits, since deadlines and killed readers depend on it.
  void tick() {
    if (session->is_answering()) note_serving();
    operations.pending.release_interrupted();
    operations.direct_readers.tick();
    engine.tick();
    reloader.tick();
    if (!has_recovered && !operations.pending.has_resent()) {
      has_recovered = true;
      keeper->tell(Message::Kind::Recovered);
    }
    if (!swapper.is_idle()) return;
    swapper.submit(Urgency::Demand, [this] {
      operations.adviser.keep_helper();
      if (!swaps.is_due()) return;
      swaps.run([this] { swap_due(); });
      if (!generations.pending().empty()) swaps.hurry();
    });
  }

  void swap_due() {
    generations.swap_due([&](const std::set<uint64_t>& serials) {
      return processes_mapping(keeper->header().device, serials);
    });
  }

  // False if a thread is still at work, and so may use any of this.
  bool stop() {
    clock = {};
    warmer.stop();
    // The session ends first, so that no reader waits for the slow steps below.
    if (session) session->end();
    const bool has_looked = operations.direct_readers.stop();
    reloader.workers().stop();
    swapper.stop();
    const bool has_engine_stopped = engine.stop(kFlushTimeout);
    const Moment deadline = Moment::clock::now() + kThreadTimeout;
    return has_looked && has_engine_stopped && reloader.workers().wait_until_idle(deadline) &&
           swapper.wait_until_idle(deadline) && warmer.workers().wait_until_idle(deadline);
  }

  const ServerOptions options;
  const std::shared_ptr<KeeperLink> keeper;
  const bool is_first = keeper->role() == KeeperLink::Role::First;
  uint64_t readahead = 0;
  bool has_recovered = false;
  std::optional<Session> session;  // Outlives the engine's threads.
  Engine engine{options.cache, options.threads};
  Generations generations{engine, keeper->ledger(), keeper, options.symlinks, options.mount.settle};
  ViewRecords::Restored restored;  // Until the takeover.
  std::mutex warming_mutex;        // So that the warmer's last list is that of the newest views.
  Warmer warmer{engine};
  Reloader reloader{{generations, keeper->ledger(), keeper, keeper->header().reloads_requested,
                     options.make_plan,
                     [this] {
                       swap_due();
                       swaps.hurry();
                       warm();
                     },
                     options.mount.settle, options.watch}};
  Operations operations;
  Pace swaps{std::chrono::milliseconds(50)};
  // Reading a process's mappings can wait for the very read that it is stuck in.
  Workers swapper{"graftfs-swap", 1, 1};
  std::jthread clock;
};

Server::Server(std::optional<Plan> plan, ServerOptions options, std::shared_ptr<KeeperLink> keeper)
    : state_(std::make_unique<State>(std::move(plan), std::move(options), std::move(keeper))) {}

// A download or a system call cannot be cut short, so the process ends around it. All that it may
// be writing is made to survive a crash.
Server::~Server() {
  if (state_->stop()) return;
  logger().debug("ending with a thread still at work");
  std::ignore = state_.release();
  ::on_exit([](int status, void* /*argument*/) { ::_exit(status); }, nullptr);
}

void Server::check_takeover() const {
  if (!state_->restored.loss.empty()) throw Error(state_->restored.loss);
  state_->operations.passthrough.check_takeover();
}

void Server::connect() { state_->connect(); }

void Server::start() { state_->start(); }

void Server::request_reload() { state_->reloader.request(); }

// Where the kernel cannot resend, every request that was taken must be answered.
void Server::leave() {
  State& state = *state_;
  const bool can_resend = state.session->can_resend();
  state.session->stop_receivers();
  state.clock = {};
  state.warmer.stop();
  const Moment deadline =
      Moment::clock::now() + (can_resend ? kLastAnswersTimeout : state.options.mount.recovery);
  while (state.operations.pending.has_any() && Moment::clock::now() < deadline) {
    state.engine.tick();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  if (!can_resend) state.operations.pending.fail_all();
  ::_exit(0);
}

}  // namespace graftfs
