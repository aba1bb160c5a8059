#include "fs/fuse/direct_readers.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "fs/fuse/processes.h"

namespace graftfs {
namespace {

constexpr auto kLastLookTimeout = std::chrono::seconds(10);
constexpr const char* kDirectPrefix = "direct/";

std::string direct_key(uint64_t number) { return kDirectPrefix + std::to_string(number); }

bool is_of_cache(const Backing& backing) { return backing.shard != nullptr; }

}  // namespace

void DirectReaders::note(const Inode& inode, pid_t process, const Backing& backing) try {
  const std::lock_guard lock(mutex_);
  Use& use = uses_.try_emplace(inode.number, Use{inode}).first->second;
  has_work_ = true;
  ++use.notes;
  const bool is_new = std::ranges::count(use.backings, backing) == 0;
  if (is_new) use.backings.push_back(backing);
  if (!use.processes.insert(process).second && !is_new) return;
  keeper_.ledger().put(
      direct_key(inode.number),
      Json::array({use.processes, std::ranges::any_of(use.backings, is_of_cache)}));
} catch (const Error& error) {
  spdlog::warn("{}", error.what());  // Only a successor needs the record.
}

void DirectReaders::resume(const std::map<uint64_t, ServedViewPtr>& views) {
  const std::lock_guard lock(mutex_);
  Ledger& ledger = keeper_.ledger();
  for (const uint64_t number : ledger.numbers(kDirectPrefix)) {
    const auto view = views.find(ServedView::generation_of(number));
    if (view == views.end() || !view->second->has_file(number)) {
      ledger.erase(direct_key(number));
      continue;
    }
    Use& use = uses_[number] = {Inode::of_file(view->second, number)};
    from_list(ledger.get(direct_key(number)), use.processes, use.lacks_shard);
    if (!use.lacks_shard || !use.inode.file->reader->file().computed())
      for (const SourceFile* source : use.inode.file->reader->sources())
        use.backings.push_back({source, nullptr, use.inode.file->link});
    has_work_ = true;
  }
}

void DirectReaders::tick() {
  queue_.expire(Moment::clock::now());
  if (has_work_ && pace_.is_due() && queue_.workers().is_idle()) look([] {});
}

void DirectReaders::look(const Workers::Task& then) {
  if (!has_work_) return then();
  queue_.run(
      Urgency::Demand, [this] { pace_.run([this] { look_now(); }); },
      [then](const std::string& /*error*/) { then(); });
}

bool DirectReaders::stop() {
  if (has_work_) queue_.workers().submit(Urgency::Demand, [this] { look_now(); });
  const bool has_ended = queue_.workers().wait_until_idle(Moment::clock::now() + kLastLookTimeout);
  queue_.workers().stop();
  return has_ended;
}

// The files that a reader may still have. The kernel reports a file as closed while a passthrough
// mapping of it lives on, and what becomes of a link's target it does not report at all.
std::set<uint64_t> DirectReaders::find_held(Uses& uses) const {
  const dev_t device = keeper_.header().device;
  std::map<pid_t, std::set<uint64_t>> mapped;
  const auto holds = [&](pid_t process, const Inode& inode) {
    // Nothing is known of another PID namespace. A view that has been replaced must be let go.
    if (process == 0)
      return inode.view->is_shown() &&
             (inode.file->link || inode.view->loaders().has_passed_through());
    if (inode.file->link) return is_running(process);
    const auto [known, is_new] = mapped.try_emplace(process);
    if (is_new) known->second = mapped_inodes(process, device);
    return known->second.contains(inode.serial());
  };
  std::set<uint64_t> held, unseen;
  const auto find_holders = [&] {
    for (auto& [number, use] : uses) {
      const Inode& inode = use.inode;
      if (passthrough_.wants(*inode.file).is_first)
        std::erase_if(use.processes, [&](pid_t process) { return !holds(process, inode); });
      use.processes.empty() ? unseen.insert(inode.serial()) : held.insert(number);
    }
  };
  find_holders();
  if (unseen.empty()) return held;
  // A child may have inherited a mapping.
  const std::set<pid_t> heirs = processes_mapping(device, unseen);
  for (auto& [number, use] : uses)
    if (use.processes.empty()) use.processes = heirs;
  find_holders();
  return held;
}

// The readers are looked for first, so a file that is then unchanged was so while they had it.
void DirectReaders::look_now() {
  Uses seen = [&] {
    const std::lock_guard lock(mutex_);
    return uses_;
  }();
  const std::set<uint64_t> held = find_held(seen);
  for (auto& [number, use] : seen) {
    std::optional<std::string> change;
    if (std::exchange(use.lacks_shard, false)) {
      if (const auto shard = use.inode.file->reader->cached().find_finished()) {
        use.backings.push_back({.shard = shard});
      } else {
        change = "its copy in the cache is damaged or gone";
        changed_.emplace_back(use.inode, Backing(), Settling());
      }
    }
    for (const Backing& backing : use.backings) {
      if (change || !(change = backing.find_change())) continue;
      changed_.emplace_back(use.inode, backing, Settling());
    }
    if (change) report(use, *change);
    const std::lock_guard lock(mutex_);
    Use& now = uses_.at(number);
    if (!change && now.notes != use.notes) continue;
    if (!change && held.contains(number)) {
      now = use;
      continue;
    }
    keeper_.ledger().erase(direct_key(number));
    uses_.erase(number);
  }
  std::erase_if(changed_, [&](auto& entry) {
    if (!std::get<Settling>(entry).is_over(std::get<Backing>(entry), settle_)) return false;
    return keeper_.header().has_wrong_reader = true;
  });
  const std::lock_guard lock(mutex_);
  has_work_ = !uses_.empty() || !changed_.empty();
}

void DirectReaders::report(const Use& use, const std::string& change) {
  ++keeper_.header().changed_under_readers;
  use.inode.view->stats().record_error(
      changed_under_reader(use.inode.file->reader->label(), change));
}

}  // namespace graftfs
