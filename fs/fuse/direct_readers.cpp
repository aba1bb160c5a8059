#include "fs/fuse/direct_readers.h"

#include <algorithm>

#include "base/log.h"
#include "fs/fuse/processes.h"

namespace graftfs {
namespace {

constexpr auto kLastLookTimeout = std::chrono::seconds(10);
constexpr const char* kDirectPrefix = "direct/";

std::string direct_key(uint64_t number) { return kDirectPrefix + std::to_string(number); }

uint64_t mark_of(const SourceFile& source) { return leading_bits(source.facts().identity); }

// Nobody can write to it any more, and its room on the disk must not stay taken.
bool is_deleted(const Backing& backing) { return backing.file()->status().st_nlink == 0; }

bool is_unchecked_shard(const Backing& backing) {
  return backing.shard && backing.shard->trust() != FinishedShard::Trust::Vouched;
}

}  // namespace

void DirectReaders::note(const Inode& inode, pid_t process, const Backing& backing) try {
  const std::lock_guard lock(mutex_);
  Use& use = uses_.try_emplace(inode.number, Use{inode}).first->second;
  has_work_ = true;
  ++use.notes;
  const bool is_new = std::ranges::count(use.backings, backing) == 0;
  if (is_new) use.backings.push_back(backing);
  if (is_new && backing.shard) use.kept_shards.push_back(keeper_.keep(backing.shard->file()));
  if (!use.processes.insert(process).second && !is_new) return;
  std::set<uint64_t> sources;
  for (const Backing& each : use.backings)
    if (!each.shard) sources.insert(mark_of(*each.source));
  keeper_.ledger().put(direct_key(inode.number),
                       Json::array({use.processes, use.kept_shards, sources}));
} catch (const Error& error) {
  logger().warn("{}", error.what());  // Only a successor needs the record.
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
    std::set<uint64_t> sources;
    from_list(ledger.get(direct_key(number)), use.processes, use.kept_shards, sources);
    FileReader& reader = *use.inode.file->reader;
    for (const uint64_t id : use.kept_shards)
      if (File shard = keeper_.fetch(id, "a cached shard"))
        use.backings.push_back({.shard = reader.cached().adopt_finished(std::move(shard))});
    for (const SourceFile* source : reader.sources())
      if (source->local() != nullptr && sources.contains(mark_of(*source)))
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
  if (has_ended) return true;
  const std::lock_guard lock(mutex_);
  for (const auto& [number, use] : uses_)
    if (std::ranges::any_of(use.backings, is_unchecked_shard))
      report(use, "its copy in the cache was touched, and could not be checked in time");
  return false;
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
      if (!inode.view->is_shown() && std::ranges::all_of(use.backings, is_deleted)) continue;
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
    const bool is_watched = !report_change(use);
    const std::lock_guard lock(mutex_);
    Use& now = uses_.at(number);
    if (is_watched && now.notes != use.notes) continue;
    if (is_watched && held.contains(number)) {
      now.processes = use.processes;
      continue;
    }
    keeper_.ledger().erase(direct_key(number));
    for (const uint64_t id : now.kept_shards) keeper_.drop(id);
    uses_.erase(number);
  }
  std::erase_if(changed_, [&](Changed& file) {
    if (!file.settling.is_over(file.backing, settle_)) return false;
    keeper_.header().has_wrong_reader = true;
    return true;
  });
  const std::lock_guard lock(mutex_);
  has_work_ = !uses_.empty() || !changed_.empty();
}

void DirectReaders::report(const Use& use, std::string_view change) {
  ++keeper_.header().changed_under_readers;
  use.inode.view->stats().record_error(
      changed_under_reader(use.inode.file->reader->label(), change));
}

bool DirectReaders::report_change(const Use& use) {
  for (const Backing& backing : use.backings) {
    const std::optional<std::string> change = backing.find_change();
    if (!change) continue;
    changed_.push_back({use.inode, backing});
    report(use, *change);
    return true;
  }
  return false;
}

}  // namespace graftfs
