#include "fs/tree/generations.h"

#include <spdlog/spdlog.h>

#include <algorithm>

namespace graftfs {
namespace {

constexpr auto kSearchPause = std::chrono::milliseconds(500);

ServedViewPtr view_at(const ServedViews& views, const std::string& folder) {
  const auto found = views.find(folder);
  return found == views.end() ? nullptr : found->second;
}

}  // namespace

std::shared_ptr<const Tree> Generations::tree() const {
  const std::lock_guard lock(mutex_);
  return tree_;
}

bool Generations::hold(const ServedViewPtr& view) {
  const std::lock_guard lock(mutex_);
  if (view_at(tree_->views(), view->view().folder) != view) return false;
  view->note_open();
  return true;
}

std::vector<std::string> Generations::pending() const {
  const std::lock_guard lock(mutex_);
  std::set<std::string> folders;
  for (const ServedViews* views : {&wanted_, &tree_->views()}) {
    for (const auto& [folder, view] : *views)
      if (view_at(wanted_, folder) != view_at(tree_->views(), folder)) folders.insert(folder);
  }
  return {folders.begin(), folders.end()};
}

void Generations::offer(std::vector<View> views) {
  const std::lock_guard change(change_mutex_);
  const auto shown = tree();
  ServedViews offered;
  for (View& view : views) {
    const auto fresh =
        std::make_shared<ServedView>(std::move(view), ++generations_, engine_, symlinks_);
    const ServedViewPtr old = view_at(shown->views(), fresh->view().folder);
    offered[fresh->view().folder] = old && old->can_stand_for(*fresh) ? old : fresh;
  }
  const std::lock_guard lock(mutex_);
  wanted_.swap(offered);
}

bool Generations::is_settled(const ServedView& view, uint64_t opens, const IsMapped& is_mapped) {
  const ServedView::Use use = view.use();
  if (use.open_files > 0) return false;
  if (view.stats().passthrough_opens == 0) return !use.last || Clock::now() - *use.last >= settle_;
  // The kernel reports a file as closed while a passthrough mapping of it lives on, and never
  // reports the mapping's end. So the idle time starts when a search finds none.
  MappingSearch& search = searches_[view.generation()];
  if ((search.found || search.opens != opens) && Clock::now() - search.time >= kSearchPause) {
    const bool found = is_mapped(view);
    search = {Clock::now(), opens, found};
  }
  return !search.found && search.opens == opens && Clock::now() - search.time >= settle_;
}

void Generations::swap_idle(const IsMapped& is_mapped) {
  const std::lock_guard change(change_mutex_);
  const auto shown = tree();
  ServedViews next = shown->views();
  std::vector<std::pair<ServedViewPtr, uint64_t>> retiring;  // With its count of opens.
  for (const std::string& folder : pending()) {
    if (const ServedViewPtr old = view_at(next, folder)) {
      const uint64_t opens = old->stats().opens;
      if (!is_settled(*old, opens, is_mapped)) continue;
      retiring.emplace_back(old, opens);
      next.erase(folder);
    }
    if (const ServedViewPtr fresh = view_at(wanted_, folder)) next[folder] = fresh;
  }
  if (next == shown->views()) return;
  std::shared_ptr<const Tree> built;
  try {
    built = std::make_shared<Tree>(std::move(next), *shown);
  } catch (const Error&) {
    return;  // A view that is still in use has a path that a new one needs.
  }
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [view, opens] : retiring)
      if (view->stats().opens != opens) return;
    tree_ = built;
  }
  for (const auto& [view, opens] : retiring) {
    searches_.erase(view->generation());
    spdlog::info("view '{}' now follows the new recipe", view->view().name);
  }
}

}  // namespace graftfs
