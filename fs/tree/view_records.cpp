#include "fs/tree/view_records.h"

#include "fs/tree/replay.h"

namespace graftfs {
namespace {

std::string plan_key(uint64_t plan) { return fmt::format("plan/{}", plan); }
std::string view_key(uint64_t generation) { return fmt::format("view/{}", generation); }

std::set<uint64_t> generations_of(const ServedViews& views) {
  std::set<uint64_t> generations;
  for (const auto& [folder, view] : views) generations.insert(view->generation());
  return generations;
}

}  // namespace

void ViewRecords::add(const PlanBasis& basis, const std::vector<ServedViewPtr>& views) {
  const uint64_t plan = leading_bits(random_digest());
  std::set<std::string> names;
  for (const ServedViewPtr& view : views) names.insert(view->view().name);
  ledger_.put(plan_key(plan), Json::array({names, basis.journal->answers()}));
  plans_[plan] = {basis.journal->close(), basis.planning_time};
  for (const ServedViewPtr& view : views) {
    ledger_.put(view_key(view->generation()), Json::array({plan, outline_of(*view)}));
    views_[view->generation()] = {view, plan};
  }
}

void ViewRecords::set_basis(const PlanBasis& basis) {
  basis_ =
      Json::array({basis.journal->answers(Journal::Holds::UntilReload), basis.watched.saved()});
}

void ViewRecords::commit(const Lineup& lineup) {
  ledger_.put("lineup",
              Json::array({lineup.last_generation, lineup.created, generations_of(lineup.shown),
                           generations_of(lineup.wanted), basis_}));
}

void ViewRecords::erase_view(uint64_t generation) {
  ledger_.erase_below(Loaders::prefix_of(generation));
  ledger_.erase(view_key(generation));
}

void ViewRecords::forget_ended() {
  std::set<uint64_t> needed;
  std::erase_if(views_, [&](const auto& entry) {
    const bool has_ended = entry.second.view.expired();
    has_ended ? erase_view(entry.first) : void(needed.insert(entry.second.plan));
    return has_ended;
  });
  std::erase_if(plans_, [&](const auto& entry) {
    if (!needed.contains(entry.first)) ledger_.erase(plan_key(entry.first));
    return !needed.contains(entry.first);
  });
}

std::chrono::nanoseconds ViewRecords::planning_time() const {
  std::chrono::nanoseconds total{};
  for (const auto& [id, plan] : plans_) total += plan.planning_time;
  return total;
}

ViewRecords::Restored ViewRecords::restore(const MakePlan& make_plan, std::set<uint64_t> open,
                                           Engine& engine) {
  Restored restored;
  std::set<uint64_t> shown, wanted;
  from_list(ledger_.get("lineup"), restored.lineup.last_generation, restored.lineup.created, shown,
            wanted, basis_);
  restored.basis = {.journal = std::make_shared<Journal>(keeper_, basis_.at(0)),
                    .watched = Watched::load(basis_.at(1))};
  open.insert(shown.begin(), shown.end());
  open.insert(wanted.begin(), wanted.end());
  std::map<uint64_t, std::map<uint64_t, Json>> outlines;  // By plan and generation.
  for (const uint64_t generation : open) {
    const Json record = ledger_.get(view_key(generation));
    outlines[record.at(0)][generation] = record.at(1);
  }
  for (const auto& [plan, of_plan] : outlines) {
    const Moment start = Moment::clock::now();
    const Json record = ledger_.get(plan_key(plan));
    const auto journal = std::make_shared<Journal>(keeper_, record.at(1));
    Replay replay(make_plan, journal, record.at(0));
    for (const auto& [generation, outline] : of_plan) {
      const auto [view, loss] = replay.remake(outline, generation, engine, ledger_);
      views_[generation] = {view, plan};
      restored.by_generation[generation] = view;
      if (shown.contains(generation)) restored.lineup.shown[view->view().folder] = view;
      if (wanted.contains(generation)) restored.lineup.wanted[view->view().folder] = view;
      if (!loss.empty() && (shown.contains(generation) || wanted.contains(generation)))
        restored.loss = loss;
    }
    plans_[plan] = {journal->close(), Moment::clock::now() - start};
  }
  return restored;
}

bool ViewRecords::have_same_views(const Ledger& one, const Ledger& other) {
  return one.get("lineup") == other.get("lineup") && one.numbers("plan/") == other.numbers("plan/");
}

void ViewRecords::erase_leftovers() {
  for (const uint64_t generation : ledger_.numbers("view/"))
    if (!views_.contains(generation)) erase_view(generation);
  for (const uint64_t plan : ledger_.numbers("plan/"))
    if (!plans_.contains(plan)) ledger_.erase(plan_key(plan));
}

}  // namespace graftfs
