#pragma once

#include "base/threads.h"
#include "fs/tree/status.h"

namespace graftfs {

// Plans again, on request, when a source has changed under a view and, if it `watches`, when the
// recipe or its folders have. It has a thread of its own, since planning may hash or download.
class Reloader {
 public:
  struct Setup {
    Generations& generations;
    Ledger& ledger;
    std::shared_ptr<FileKeeper> keeper;
    std::atomic<uint64_t>& requests;  // The keeper adds its requests too.
    MakePlan make_plan;
    std::function<void()> on_offer;  // Called after new views have been offered.
    std::chrono::milliseconds settle;
    bool watches;
  };

  // It goes on where the ledger says that a predecessor stopped.
  explicit Reloader(Setup setup);
  // `basis` belongs to the views that were offered last. Call this before any other method.
  void start_from(PlanBasis basis, std::optional<LeftOutViews> left_out = {});

  // The request is done once ReloadState::finished reaches the number returned. Thread-safe.
  uint64_t request();
  ReloadState state() const;
  // Has the sources looked at now and then. Call it often, from one thread; it never waits.
  void tick();

  Workers& workers() { return worker_; }

 private:
  // A stale view is planned again once its sources have had one stamp for the settling time.
  struct Healing {
    std::optional<Digest> stamp;
    Moment due;
  };

  void reload();
  ServedViews keep_unchanged(Plan& plan) const;
  void save(const ReloadState& state, unsigned attempts) const;
  void watch();
  void heal();
  // Returns the error, if there is one.
  std::string try_to_heal(const std::set<std::string>& views);

  const Setup setup_;
  Pace looks_{std::chrono::seconds(1)};

  // Only the worker uses these.
  PlanBasis basis_;
  // What the watched files were at the last look, and at the last reload, even a refused one.
  Watched seen_, tried_;
  Moment next_retry_ = Moment::max();
  uint64_t own_request_ = 0;             // watch()'s last request, if no other was waiting.
  std::map<uint64_t, Healing> healing_;  // By generation.
  // How often this server and earlier ones have tried the unfinished reload.
  unsigned attempts_ = 0;

  mutable std::mutex mutex_;
  ReloadState state_;
  Workers worker_{"graftfs-reload", 1, 1};
};

}  // namespace graftfs
