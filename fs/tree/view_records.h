#pragma once

#include "fs/tree/tree.h"

namespace graftfs {

// Throws if the plan is refused.
using MakePlan = std::function<Plan(const PlanRequest&)>;

// The generations that a mount has.
struct Lineup {
  uint64_t last_generation = 0;
  time_t created = 0;  // When the tree was made.
  ServedViews shown, wanted;
};

// Keeps in the ledger what a successor needs to make the same views again: each plan's journal,
// each view's files, and the lineup. A record is written before any that refers to it, and erased
// after. Not thread-safe.
class ViewRecords {
 public:
  ViewRecords(Ledger& ledger, std::shared_ptr<FileKeeper> keeper)
      : ledger_(ledger), keeper_(std::move(keeper)) {}

  // Closes the journal. From now on, these views are made again from this plan.
  void add(const PlanBasis& basis, const std::vector<ServedViewPtr>& views);
  // Views heal with this basis, and --watch compares with it. The next commit() records it.
  void set_basis(const PlanBasis& basis);
  void commit(const Lineup& lineup);
  // Lets go of the views that have ended, and of the plans and sources that only they needed.
  void forget_ended();
  // The total over all the plans that a successor would make again.
  std::chrono::nanoseconds planning_time() const;

  struct Restored {
    Lineup lineup;
    PlanBasis basis;
    std::map<uint64_t, ServedViewPtr> by_generation;
    // Why a file that is shown or wanted could not be made again, if one could not.
    std::string loss;
  };
  // Also makes the generations in `open`. A file that does not come out the same fails every read,
  // and its view counts as stale. It writes nothing.
  Restored restore(const MakePlan& make_plan, std::set<uint64_t> open, Engine& engine);
  // Erases what a predecessor left and restore() did not need.
  void erase_leftovers();
  static bool have_same_views(const Ledger& one, const Ledger& other);

 private:
  struct KeptView {
    std::weak_ptr<ServedView> view;
    uint64_t plan;
  };

  struct KeptPlan {
    Journal::KeptFiles files;
    std::chrono::nanoseconds planning_time;
  };

  void erase_view(uint64_t generation);

  Ledger& ledger_;
  const std::shared_ptr<FileKeeper> keeper_;
  Json basis_;
  std::map<uint64_t, KeptView> views_;  // By generation.
  std::map<uint64_t, KeptPlan> plans_;
};

}  // namespace graftfs
