#pragma once

#include "fs/tree/view_records.h"

namespace graftfs {

// The views that a mount shows, and those that wait to replace them. A change is in the ledger
// before a request can see it. Thread-safe.
class Generations {
 public:
  // The processes that map a file with one of these serial numbers.
  using FindMappers = std::function<std::set<pid_t>(const std::set<uint64_t>& serials)>;

  Generations(Engine& engine, Ledger& ledger, std::shared_ptr<FileKeeper> keeper, bool symlinks,
              std::chrono::milliseconds settle)
      : engine_(engine),
        ledger_(ledger),
        symlinks_(symlinks),
        settle_(settle),
        records_(ledger, std::move(keeper)) {}

  // Call these before any other method. ViewRecords explains them.
  ViewRecords::Restored restore(const MakePlan& make_plan, const std::set<uint64_t>& open);
  void erase_leftovers() { records_.erase_leftovers(); }

  std::shared_ptr<const Tree> tree() const;
  // The views that were offered last.
  ServedViews wanted() const;
  // Counts an open of one of the view's files. Returns false if the view is no longer shown.
  bool hold(const ServedViewPtr& view, pid_t process);
  // About how long a successor would take to make all its views again.
  std::chrono::nanoseconds planning_time() const { return planning_time_; }
  // The places where what is shown is not yet what was last offered.
  std::set<ViewPlace> pending() const;

  enum class Others : uint8_t { Remove, Keep };
  // Makes these the views to show. Unchanged views keep their inodes, and the `kept` ones stay in
  // any case. Only one thread may call it.
  void offer(std::vector<View> views, PlanBasis basis, Others others, ServedViews kept = {});
  // Replaces each outdated view that nothing has used for the settling time. One that is failing,
  // or has been stale that long, is replaced at once, since a loader that retries would never leave
  // it idle. The outdated views of one folder are replaced together.
  void swap_due(const FindMappers& find_mappers);

 private:
  using Clock = Moment::clock;

  // A search for mappings of a view, made while none of its files was open.
  struct MappingSearch {
    Clock::time_point time;
    uint64_t opens = 0;
    bool found = true;  // Until a first search says otherwise.
  };

  struct Retirement {
    ServedViewPtr view, successor;  // A view that was renamed has a successor too.
    uint64_t opens;
    bool is_forced;
  };

  bool is_settled(ServedView& view, uint64_t opens, Moment long_ago,
                  const FindMappers& find_mappers);
  std::optional<std::vector<Retirement>> due_retirements(const std::vector<ViewPlace>& outdated,
                                                         const Tree& shown, Moment long_ago,
                                                         const FindMappers& find_mappers);
  bool switch_to(const std::shared_ptr<const Tree>& next, const std::vector<Retirement>& retiring);

  Engine& engine_;
  Ledger& ledger_;
  bool symlinks_;
  std::chrono::milliseconds settle_;

  std::atomic<uint64_t> generations_ = 0;
  std::atomic<std::chrono::nanoseconds> planning_time_{};

  std::mutex change_mutex_;  // Held to change `wanted_` or `tree_`. Taken before `mutex_`.
  std::map<uint64_t, MappingSearch> searches_;  // By generation.
  ViewRecords records_;

  mutable std::mutex mutex_;
  std::shared_ptr<const Tree> tree_ = std::make_shared<Tree>(ServedViews(), std::time(nullptr));
  ServedViews wanted_;
};

}  // namespace graftfs
