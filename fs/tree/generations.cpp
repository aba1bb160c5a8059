#include "fs/tree/generations.h"

#include <spdlog/spdlog.h>

#include <algorithm>

namespace graftfs {
namespace {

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

bool Generations::is_settled(const ServedView& view) const {
  const ServedView::Use use = view.use();
  return use.open_files == 0 && (!use.last || Clock::now() - *use.last >= settle_);
}

void Generations::swap_idle(const IsMapped& is_mapped) {
  const std::lock_guard change(change_mutex_);
  const auto shown = tree();
  ServedViews next = shown->views();
  std::vector<std::pair<ServedViewPtr, uint64_t>> retiring;  // With its count of opens.
  for (const std::string& folder : pending()) {
    if (const ServedViewPtr old = view_at(next, folder)) {
      const uint64_t opens = old->stats().opens;
      // The kernel reports a file as closed while a passthrough mapping of it lives on.
      if (is_mapped(*old, old->use().mappers)) last_seen_mapped_[old->generation()] = Clock::now();
      const auto mapped = last_seen_mapped_.find(old->generation());
      if (mapped != last_seen_mapped_.end() && Clock::now() - mapped->second < settle_) continue;
      if (!is_settled(*old)) continue;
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
    last_seen_mapped_.erase(view->generation());
    spdlog::info("view '{}' now follows the new recipe", view->view().name);
  }
}

}  // namespace graftfs
