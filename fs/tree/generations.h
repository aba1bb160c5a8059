#pragma once

#include "fs/tree/tree.h"

namespace graftfs {

// The views that a mount shows, and those that wait to replace them. Thread-safe.
class Generations {
 public:
  // Whether any process has a file of the view mapped.
  using IsMapped = std::function<bool(const ServedView&)>;

  Generations(Engine& engine, bool symlinks, std::chrono::milliseconds settle)
      : engine_(engine), symlinks_(symlinks), settle_(settle) {}

  std::shared_ptr<const Tree> tree() const;
  // Counts an open of one of its files. False if the view is no longer shown.
  bool hold(const ServedViewPtr& view);
  // The folders where what is shown is not yet what was last offered.
  std::vector<std::string> pending() const;

  // Makes these the views to show. Unchanged ones keep their inodes.
  void offer(std::vector<View> views);
  // Replaces each outdated view that nothing has used for the settling time.
  void swap_idle(const IsMapped& is_mapped);

 private:
  using Clock = ServedView::Clock;

  // A search for mappings of a view, made while none of its files was open.
  struct MappingSearch {
    Clock::time_point time;
    uint64_t opens = 0;
    bool found = false;
  };

  bool is_settled(const ServedView& view, uint64_t opens, const IsMapped& is_mapped);

  Engine& engine_;
  bool symlinks_;
  std::chrono::milliseconds settle_;

  std::mutex change_mutex_;  // Taken before `mutex_`.
  uint64_t generations_ = 0;
  std::map<uint64_t, MappingSearch> searches_;  // By generation.

  mutable std::mutex mutex_;
  std::shared_ptr<const Tree> tree_ = std::make_shared<Tree>(ServedViews(), Tree());
  ServedViews wanted_;
};

}  // namespace graftfs
