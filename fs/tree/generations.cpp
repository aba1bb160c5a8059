#include "fs/tree/generations.h"

#include <algorithm>

#include "base/log.h"

namespace graftfs {
namespace {

constexpr auto kSearchPause = std::chrono::milliseconds(500);

ServedViewPtr view_at(const ServedViews& views, const ViewPlace& place) {
  const auto found = views.find(place);
  return found == views.end() ? nullptr : found->second;
}

std::set<uint64_t> serials_of(ServedView& view) {
  std::set<uint64_t> serials;
  for (size_t index = 0; index < view.files().size(); ++index)
    serials.insert(view.serial_of(view.file_number(index)));
  return serials;
}

}  // namespace

ViewRecords::Restored Generations::restore(const MakePlan& make_plan,
                                           const std::set<uint64_t>& open) {
  ViewRecords::Restored restored = records_.restore(make_plan, open, engine_);
  planning_time_ = records_.planning_time();
  generations_ = restored.lineup.last_generation;
  tree_ = std::make_shared<Tree>(restored.lineup.shown, restored.lineup.created);
  wanted_ = restored.lineup.wanted;
  return restored;
}

std::shared_ptr<const Tree> Generations::tree() const {
  const std::lock_guard lock(mutex_);
  return tree_;
}

ServedViews Generations::wanted() const {
  const std::lock_guard lock(mutex_);
  return wanted_;
}

bool Generations::hold(const ServedViewPtr& view, pid_t process) {
  const std::lock_guard lock(mutex_);
  if (view_at(tree_->views(), view->place()) != view) return false;
  ++view->stats().opens;
  view->loaders().note_open(process);
  return true;
}

std::set<ViewPlace> Generations::pending() const {
  const std::lock_guard lock(mutex_);
  std::set<ViewPlace> places;
  for (const ServedViews* views : {&wanted_, &tree_->views()}) {
    for (const auto& [place, view] : *views)
      if (view_at(wanted_, place) != view_at(tree_->views(), place)) places.insert(place);
  }
  return places;
}

void Generations::offer(std::vector<View> views, PlanBasis basis, Others others, ServedViews kept) {
  const Moment start = Clock::now();
  const auto shown = tree();
  ServedViews offered = others == Others::Keep ? wanted() : std::move(kept);
  std::vector<ServedViewPtr> unchanged, planned;
  const auto link_of = [&](const ViewFile& file) {
    return symlinks_ ? file.link_target() : std::nullopt;
  };
  for (View& view : views) {
    const auto fresh = engine_.make_disposed<ServedView>(
        std::move(view), ++generations_, std::time(nullptr), engine_, ledger_, link_of);
    const ServedViewPtr old = view_at(shown->views(), fresh->place());
    offered[fresh->place()] = planned.emplace_back(fresh);
    if (old && old->can_stand_for(*fresh)) unchanged.push_back(old);
  }
  const std::lock_guard change(change_mutex_);
  for (const ServedViewPtr& old : unchanged)
    if (view_at(tree_->views(), old->place()) == old) offered[old->place()] = old;
  // An unchanged view moves to the new plan too, so that the old plan's sources can be closed.
  for (ServedViewPtr& view : planned) view = offered.at(view->place());
  basis.planning_time += Clock::now() - start;
  records_.add(basis, planned);
  planning_time_ = records_.planning_time();
  if (others == Others::Remove) records_.set_basis(basis);
  records_.commit({generations_, tree_->created(), tree_->views(), offered});
  const std::lock_guard lock(mutex_);
  wanted_.swap(offered);
}

bool Generations::is_settled(ServedView& view, uint64_t opens, Moment long_ago,
                             const FindMappers& find_mappers) {
  const Loaders::Use use = view.loaders().use();
  if (use.open_files > 0) return false;
  if (!view.loaders().has_passed_through()) return !use.last || *use.last < long_ago;
  // The kernel reports a file as closed while a passthrough mapping of it lives on, and never
  // reports the mapping's end. So the idle time starts when a search finds none.
  MappingSearch& search = searches_[view.generation()];
  if ((search.found || search.opens != opens) && Clock::now() - search.time >= kSearchPause) {
    const bool found = !find_mappers(serials_of(view)).empty();
    search = {Clock::now(), opens, found};
  }
  return !search.found && search.opens == opens && Clock::now() - search.time >= settle_;
}

// `outdated` are places in one folder. Null if they must wait: a loader may need several of them,
// such as a model and its projector, and they may have files in common.
std::optional<std::vector<Generations::Retirement>> Generations::due_retirements(
    const std::vector<ViewPlace>& outdated, const Tree& shown, Moment long_ago,
    const FindMappers& find_mappers) {
  const auto added = std::ranges::find_if(
      outdated, [&](const ViewPlace& place) { return !shown.views().contains(place); });
  std::vector<Retirement> due;
  bool is_forced = false, is_idle = true;
  for (const ViewPlace& place : outdated) {
    const ServedViewPtr old = view_at(shown.views(), place);
    if (!old) continue;
    const bool is_gone = !wanted_.contains(place) && added != outdated.end();
    due.push_back({old, view_at(wanted_, is_gone ? *added : place), old->stats().opens, false});
    // The wait protects a process whose load had ended before the source changed.
    is_forced |= old->was_stale_before(long_ago) || old->stats().has_failed_within(settle_);
  }
  for (Retirement& old : due) {
    old.is_forced = is_forced;
    if (!is_forced)
      is_idle &= is_settled(*old.view, old.opens, long_ago, find_mappers);
    else if (old.successor)
      old.successor->loaders().interrupt(find_mappers(serials_of(*old.view)));
  }
  return is_idle ? std::optional(std::move(due)) : std::nullopt;
}

// This takes the same lock as hold(), so that every open of an old view is either seen here or
// refused.
bool Generations::switch_to(const std::shared_ptr<const Tree>& next,
                            const std::vector<Retirement>& retiring) {
  const std::lock_guard lock(mutex_);
  for (const Retirement& old : retiring)
    if (!old.is_forced && old.view->stats().opens != old.opens) return false;
  for (const Retirement& old : retiring)
    if (old.successor) old.successor->loaders().interrupt(old.view->loaders().processes());
  records_.commit({generations_, next->created(), next->views(), wanted_});
  tree_ = next;
  return true;
}

void Generations::swap_due(const FindMappers& find_mappers) {
  const std::lock_guard change(change_mutex_);
  records_.forget_ended();
  planning_time_ = records_.planning_time();
  const auto shown = tree();
  const Moment long_ago = Clock::now() - settle_;
  for (const auto& [place, view] : shown->views()) view->loaders().forget_before(long_ago);
  std::map<std::string, std::vector<ViewPlace>> outdated;
  for (const ViewPlace& place : pending()) outdated[place.folder].push_back(place);
  if (outdated.empty()) return;

  ServedViews next = shown->views();
  std::vector<Retirement> retiring;
  for (const auto& [folder, places] : outdated) {
    const auto due = due_retirements(places, *shown, long_ago, find_mappers);
    if (!due) continue;
    retiring.insert(retiring.end(), due->begin(), due->end());
    for (const ViewPlace& place : places) {
      next.erase(place);
      if (const ServedViewPtr fresh = view_at(wanted_, place)) next[place] = fresh;
    }
  }
  if (next == shown->views()) return;
  std::shared_ptr<const Tree> built;
  try {
    built = std::make_shared<Tree>(std::move(next), std::time(nullptr));
  } catch (const Error&) {
    return;  // A view that is still in use has a path that a new one needs.
  }
  if (!switch_to(built, retiring)) return;
  for (const Retirement& old : retiring) {
    old.view->retire();
    searches_.erase(old.view->generation());
    logger().info("view '{}' was {}", old.view->view().name,
                  !old.successor         ? "removed"
                  : old.view->is_stale() ? "rebuilt from its changed sources"
                                         : "rebuilt from the new recipe");
  }
}

}  // namespace graftfs
