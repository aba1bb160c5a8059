#include "fs/tree/reloader.h"

#include <spdlog/spdlog.h>

namespace graftfs {
namespace {

constexpr auto kPauseBetweenLooks = std::chrono::seconds(1);
constexpr auto kPauseAfterFailure = std::chrono::minutes(1);

}  // namespace

uint64_t Reloader::request() {
  const std::lock_guard lock(mutex_);
  worker_.submit(Urgency::Demand, [this] { reload(); });
  return ++state_.requested;
}

ReloadState Reloader::state() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

void Reloader::tick() {
  if (Moment::clock::now() < next_look_ || !worker_.is_idle()) return;
  next_look_ = Moment::clock::now() + kPauseBetweenLooks;
  worker_.submit(Urgency::Prefetch, [this] {
    if (watches_) watch();
    heal();
  });
}

// One reload answers every request made before it began.
void Reloader::reload() {
  const ReloadState before = state();
  if (before.finished == before.requested) return;
  std::string error;
  try {
    Plan plan = plan_again_(nullptr);
    generations_.offer(std::move(plan.views), Generations::Others::Remove);
    basis_ = std::move(plan.basis);
    seen_ = tried_ = basis_.watched;
    on_offer_();
  } catch (const std::exception& failure) {
    error = failure.what();
    spdlog::error("reload refused, the old views are still being served: {}", error);
  }
  const std::lock_guard lock(mutex_);
  state_.finished = before.requested;
  state_.failures += error.empty() ? 0 : 1;
  state_.error = std::move(error);
}

// A change must be the same at two looks, so that a file which is being saved is not read.
void Reloader::watch() try {
  const Watched before = std::exchange(seen_, seen_.again());
  // What made a reload fail may be mended in a file that is not watched.
  const bool retries = !state().error.empty() && Moment::clock::now() >= next_retry_;
  if (seen_ != before || (seen_ == tried_ && !retries)) return;
  tried_ = seen_;
  next_retry_ = Moment::clock::now() + kPauseAfterFailure;
  request();
} catch (const std::exception& failure) {
  spdlog::error("cannot look for changes: {}", failure.what());
}

void Reloader::heal() {
  std::map<uint64_t, Healing> stale;
  std::set<std::string> due;
  for (const auto& [folder, view] : generations_.wanted()) {
    if (!view->find_staleness()) continue;
    Healing& healing = stale[view->generation()] = healing_[view->generation()];
    const std::optional<Digest> stamp = view->write_stamp();
    const Moment now = Moment::clock::now();
    if (!stamp || stamp != healing.stamp) healing = {stamp, now + settle_};
    if (now < healing.due) continue;
    healing.due = now + kPauseAfterFailure;
    due.insert(view->view().name);
  }
  healing_ = std::move(stale);
  // Together they share their open sources, but one that cannot be planned must not hold back the
  // others.
  if (due.empty() || try_to_heal(due) || due.size() == 1) return;
  for (const std::string& view : due) try_to_heal({view});
}

// The recipe and the Hub's revisions stay as they were, since nobody has asked for a reload.
bool Reloader::try_to_heal(const std::set<std::string>& views) try {
  const Replan replan{basis_, views};
  generations_.offer(plan_again_(&replan).views, Generations::Others::Keep);
  on_offer_();
  return true;
} catch (const std::exception& failure) {
  if (views.size() == 1)
    spdlog::error("view '{}' cannot be rebuilt from its changed sources: {}", *views.begin(),
                  failure.what());
  return false;
}

}  // namespace graftfs
