#include "fs/tree/reloader.h"

#include <fmt/format.h>

#include "base/log.h"
#include "overlay/plan/mean.h"

namespace graftfs {
namespace {

constexpr auto kPauseAfterFailure = std::chrono::minutes(1);
// A recipe whose planning kills the server must not take the old views with it.
constexpr unsigned kMostReloadAttempts = 3;
// A writer may pause between two shards, and the half that it has saved is no model.
constexpr int kSettlesForSomeShards = 10;

// Planning is to take only a small share of the time, even if it fails again and again.
Moment after_pause(std::chrono::nanoseconds planning_time) {
  return Moment::clock::now() +
         std::max<std::chrono::nanoseconds>(kPauseAfterFailure, 200 * planning_time);
}

}  // namespace

Reloader::Reloader(Setup setup) : setup_(std::move(setup)) {
  if (const Json record = setup_.ledger.get("reload"); !record.is_null())
    from_list(record, state_.finished, state_.failures, state_.error, attempts_);
  if (const Json record = setup_.ledger.get("left out"); !record.is_null())
    record.get_to(state_.left_out);
  if (const Json record = setup_.ledger.get("own reload"); !record.is_null())
    record.get_to(own_request_);
}

void Reloader::start_from(PlanBasis basis, std::optional<LeftOutViews> left_out) {
  basis_ = std::move(basis);
  seen_ = tried_ = basis_.watched;
  next_retry_ = after_pause(basis_.planning_time);
  if (!left_out) return;
  const std::lock_guard lock(mutex_);
  state_.left_out = std::move(*left_out);
  state_.half_saved = seen_.half_saved();
  save(state_, attempts_);
}

uint64_t Reloader::request() {
  const uint64_t request = ++setup_.requests;
  worker_.submit(Urgency::Demand, [this] { reload(); });
  return request;
}

ReloadState Reloader::state() const {
  const std::lock_guard lock(mutex_);
  ReloadState state = state_;
  state.requested = setup_.requests;
  return state;
}

void Reloader::tick() {
  if (!worker_.is_idle()) return;
  if (const ReloadState now = state(); now.finished != now.requested)
    return worker_.submit(Urgency::Demand, [this] { reload(); });
  if (!looks_.is_due()) return;
  worker_.submit(Urgency::Prefetch, [this] {
    looks_.run([this] {
      if (setup_.watches) watch();
      // A reload may be about to remove a view whose folder is half saved.
      if (seen_ == tried_ && state().finished == setup_.requests) heal();
    });
    const auto is_near = [&](const auto& entry) {
      return entry.second.due < Moment::clock::now() + kPauseAfterFailure / 2;
    };
    if (seen_ != tried_ || std::ranges::any_of(healing_, is_near)) looks_.hurry();
  });
}

// One reload answers every request made before it began.
void Reloader::reload() {
  const ReloadState before = state();
  if (before.finished == before.requested) return;
  std::string error;
  try {
    if (attempts_ == kMostReloadAttempts) {
      seen_ = tried_ = seen_.again();
      next_retry_ = Moment::clock::now() + kPauseAfterFailure;
      fail("the server died {} times while it planned the new recipe", attempts_);
    }
    save(before, ++attempts_);
    // Whoever asks for a reload takes the folders as they are.
    const bool is_proven = !basis_.watched.has_any_file_changed();
    Plan plan = setup_.make_plan(
        {.journal = std::make_shared<Journal>(setup_.keeper),
         .watched = before.requested == own_request_ ? seen_.successor() : Watched(),
         .is_recipe_proven = is_proven});
    ServedViews kept = is_proven ? keep_unchanged(plan) : ServedViews();
    setup_.generations.offer(std::move(plan.views), plan.basis, Generations::Others::Remove,
                             std::move(kept));
    start_from(std::move(plan.basis), std::move(plan.left_out));
    setup_.on_offer();
  } catch (const std::exception& failure) {
    error = describe(failure);
    logger().error("reload refused, the old views are still being served: {}", error);
  }
  const std::lock_guard lock(mutex_);
  state_.finished = before.requested;
  state_.failures += error.empty() ? 0 : 1;
  state_.error = std::move(error);
  save(state_, attempts_ = 0);
}

// If neither the recipe nor a view's folder has changed, it was refused for something else, such as
// a base that is out of reach. The view that was made earlier is then still the right one.
ServedViews Reloader::keep_unchanged(Plan& plan) const {
  ServedViews kept;
  const ServedViews wanted = setup_.generations.wanted();
  const FilesByPath planned = files_by_path(plan);
  for (const ViewRecipe& view : plan.basis.recipe->views) {
    const auto error = plan.left_out.find(view.name);
    const auto old = wanted.find({view.folder(), view.name});
    const auto is_same = [&](const auto& variable) {
      const Node& value = variable.second;
      return !value.is_scalar() || basis_.watched.has_same_folder(plan.basis.watched, value.text());
    };
    // An earlier mean would pass for that of the folders which are there now.
    const bool is_of_other_folders = view.from && is_mean_of_folders(*view.from);
    if (error == plan.left_out.end() || old == wanted.end() || is_of_other_folders ||
        !std::ranges::all_of(view.variables, is_same))
      continue;
    // The new views of its folder may have another card, or another of the files that it shared.
    const View& earlier = old->second->view();
    if (std::ranges::any_of(earlier.files, [&](const ViewFilePtr& file) {
          const auto other = planned.find(earlier.path_of(*file));
          return other != planned.end() && other->second->digest != file->digest;
        }))
      continue;
    kept.insert(*old);
    error->second += " (the earlier view is still being served)";
  }
  return kept;
}

// Without the record, a successor only plans once more.
void Reloader::save(const ReloadState& state, unsigned attempts) const try {
  setup_.ledger.put("reload", Json::array({state.finished, state.failures, state.error, attempts}));
  setup_.ledger.put("left out", state.left_out);
  setup_.ledger.put("own reload", own_request_);
} catch (const Error& failure) {
  logger().warn("{}", failure.what());
}

// A change must be the same at two looks, so that a file which is being saved is not read.
void Reloader::watch() try {
  const Watched before = std::exchange(seen_, seen_.again());
  {
    const std::lock_guard lock(mutex_);
    state_.half_saved = seen_.half_saved();
  }
  // What made a reload fail may be mended in a file that is not watched.
  const ReloadState now = state();
  const bool retries =
      (!now.error.empty() || !now.left_out.empty()) && Moment::clock::now() >= next_retry_;
  if (seen_ != before || (seen_ == tried_ && !retries)) return;
  tried_ = seen_;
  next_retry_ = after_pause(basis_.planning_time);
  // A successor that took this reload for a user's would accept a folder that is half saved.
  if (now.requested == now.finished) own_request_ = now.finished + 1;
  save(now, attempts_);
  request();
} catch (const std::exception& failure) {
  logger().error("cannot look for changes: {}", describe(failure));
}

void Reloader::heal() {
  std::map<uint64_t, Healing> stale;
  std::map<std::string, std::set<std::string>> due;  // The names of views, by folder.
  const ServedViews wanted = setup_.generations.wanted();
  for (const auto& [place, view] : wanted) {
    if (!view->find_staleness()) continue;
    Healing& healing = stale[view->generation()] = healing_[view->generation()];
    const std::optional<Digest> stamp = view->write_stamp();
    const Moment now = Moment::clock::now();
    if (!stamp || stamp != healing.stamp)
      healing = {stamp,
                 now + setup_.settle * (view->is_partly_stale() ? kSettlesForSomeShards : 1)};
    if (now < healing.due) continue;
    healing.due = now + kPauseAfterFailure;
    due.try_emplace(place.folder);
  }
  // A folder heals as a whole, since its views have a card and other files in common.
  std::set<std::string> all;
  for (const auto& [place, view] : wanted) {
    if (!due.contains(place.folder)) continue;
    due.at(place.folder).insert(place.name);
    all.insert(place.name);
  }
  healing_ = std::move(stale);
  // Views that are planned together share their open sources, but a folder that cannot be planned
  // must not hold back the others.
  if (due.size() > 1 && try_to_heal(all).empty()) return;
  for (const auto& [folder, views] : due)
    if (const std::string error = try_to_heal(views); !error.empty())
      logger().error("view '{}' cannot be rebuilt from its changed sources: {}",
                     fmt::join(views, "' or '"), error);
}

// The recipe and the Hub's revisions stay as they were, since nobody has asked for a reload.
std::string Reloader::try_to_heal(const std::set<std::string>& views) try {
  const Json lasting = basis_.journal->answers(Journal::Holds::UntilReload);
  Plan plan = setup_.make_plan({std::make_shared<Journal>(setup_.keeper, lasting), views});
  setup_.generations.offer(std::move(plan.views), plan.basis, Generations::Others::Keep);
  setup_.on_offer();
  return "";
} catch (const std::exception& failure) {
  return describe(failure);
}

}  // namespace graftfs
