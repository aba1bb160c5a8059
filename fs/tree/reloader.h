#pragma once

#include "fs/tree/status.h"

namespace graftfs {

// Plans again, on request, when a source has changed under a view and, if it `watches`, when the
// recipe or its folders have. It has a thread of its own, since planning may hash or download.
class Reloader {
 public:
  // Reads the recipe anew if given null. It throws to refuse.
  using PlanAgain = std::function<Plan(const Replan*)>;

  // `on_offer` is called after new views have been offered.
  Reloader(Generations& generations, PlanBasis basis, PlanAgain plan_again,
           std::function<void()> on_offer, std::chrono::milliseconds settle, bool watches)
      : generations_(generations),
        plan_again_(std::move(plan_again)),
        on_offer_(std::move(on_offer)),
        settle_(settle),
        watches_(watches),
        basis_(std::move(basis)) {}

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
  void watch();
  void heal();
  bool try_to_heal(const std::set<std::string>& views);

  Generations& generations_;
  const PlanAgain plan_again_;
  const std::function<void()> on_offer_;
  const std::chrono::milliseconds settle_;
  const bool watches_;
  Moment next_look_;

  // Only the worker uses these.
  PlanBasis basis_;
  // At the last look, and at the last reload, even if that was refused.
  Watched seen_ = basis_.watched, tried_ = seen_;
  Moment next_retry_ = Moment::max();
  std::map<uint64_t, Healing> healing_;  // By generation.

  mutable std::mutex mutex_;
  ReloadState state_;
  Workers worker_{"graftfs-reload", 1, 1};
};

}  // namespace graftfs
