#include "fs/tree/ledger.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/text.h"

namespace graftfs {
namespace {

// A multiple of every page size.
constexpr uint64_t kLedgerGrain = 64 * kKiB;

struct LedgerRoot {
  uint32_t length;
  uint32_t compactions;  // Its lowest bit chooses the half.
};
static_assert(std::atomic_ref<uint64_t>::is_always_lock_free);

// An entry without a value erases its key.
struct EntryHead {
  uint32_t key_bytes, value_bytes;
};

std::atomic_ref<uint64_t> root_word(Bytes memory) {
  return std::atomic_ref(*reinterpret_cast<uint64_t*>(memory.data()));
}

LedgerRoot root_of(Bytes memory) { return std::bit_cast<LedgerRoot>(root_word(memory).load()); }

void set_root(Bytes memory, LedgerRoot root) { root_word(memory) = std::bit_cast<uint64_t>(root); }

Bytes half_of(Bytes memory, uint32_t compactions) {
  const uint64_t size = (memory.size() / kLedgerGrain - 1) / 2 * kLedgerGrain;
  return memory.subspan(kLedgerGrain + compactions % 2 * size, size);
}

}  // namespace

Ledger::Ledger(Bytes memory) : memory_(memory) { read_log(); }

Ledger::Ledger(size_t size) : own_(size), memory_(own_.bytes()) { set_root(memory_, {}); }

// Entries never change, until the half that holds them is given up.
std::unique_ptr<Ledger> Ledger::copy_of(Bytes memory) {
  auto copy = std::make_unique<Ledger>(memory.size());
  LedgerRoot root{};
  do {
    root = root_of(memory);
    std::memcpy(half_of(copy->memory_, 0).data(), half_of(memory, root.compactions).data(),
                root.length);
    // A write of the root, unlike a read, cannot overtake the copy.
  } while (std::bit_cast<LedgerRoot>(root_word(memory).fetch_add(0)).compactions !=
           root.compactions);
  set_root(copy->memory_, {root.length, 0});
  copy->read_log();
  return copy;
}

void Ledger::read_log() {
  entries_.clear();
  const LedgerRoot root = root_of(memory_);
  for (ConstBytes log = half_of(memory_, root.compactions).first(root.length); !log.empty();) {
    EntryHead head{};
    std::memcpy(&head, log.data(), sizeof head);
    const ConstBytes whole = log.first(sizeof head + head.key_bytes + head.value_bytes);
    entries_[std::string(text_of(whole.subspan(sizeof head, head.key_bytes)))] = {
        whole, whole.last(head.value_bytes)};
    log = log.subspan(whole.size());
  }
  std::erase_if(entries_, [](const auto& entry) { return entry.second.value.empty(); });
  live_bytes_ = 0;
  for (const auto& [key, entry] : entries_) live_bytes_ += entry.whole.size();
}

// Needs `mutex_`, as does append().
void Ledger::compact() {
  const uint32_t before = root_of(memory_).compactions;
  const Bytes old = half_of(memory_, before), fresh = half_of(memory_, before + 1);
  uint32_t length = 0;
  for (auto& [key, entry] : entries_) {
    const Bytes moved = fresh.subspan(length, entry.whole.size());
    std::ranges::copy(entry.whole, moved.begin());
    entry = {moved, moved.last(entry.value.size())};
    length += moved.size();
  }
  set_root(memory_, {length, before + 1});
  if (own_.size() == 0) ::madvise(old.data(), old.size(), MADV_REMOVE);
}

void Ledger::append(const std::string& key, ConstBytes value) {
  const EntryHead head{static_cast<uint32_t>(key.size()), static_cast<uint32_t>(value.size())};
  const uint64_t size = sizeof head + key.size() + value.size(), room = half_of(memory_, 0).size();
  // A large record must leave room for small ones, and a small one for an entry that erases.
  const uint64_t limit = size > kLedgerGrain ? room / 4 * 3 : room - kLedgerGrain;
  if (!value.empty() && live_bytes_ + size > limit)
    fail("the mount's state would take over {} of shared memory; mount fewer views or files",
         human_size(limit));
  if (root_of(memory_).length + size > std::min(room, 2 * (live_bytes_ + size) + kLedgerGrain))
    compact();
  const auto place = entries_.try_emplace(key).first;
  const LedgerRoot root = root_of(memory_);
  const Bytes whole = half_of(memory_, root.compactions).subspan(root.length, size);
  std::memcpy(whole.data(), &head, sizeof head);
  std::ranges::copy(bytes_of(key), whole.subspan(sizeof head).begin());
  std::ranges::copy(value, whole.last(value.size()).begin());
  set_root(memory_, {static_cast<uint32_t>(root.length + size), root.compactions});
  live_bytes_ += (value.empty() ? 0 : size) - place->second.whole.size();
  place->second = {whole, whole.last(value.size())};
  if (value.empty()) entries_.erase(place);
}

void Ledger::put(const std::string& key, const Json& value) {
  std::string encoded;
  Json::to_cbor(value, encoded);
  const std::lock_guard lock(mutex_);
  append(key, bytes_of(encoded));
}

void Ledger::erase(const std::string& key) {
  const std::lock_guard lock(mutex_);
  if (entries_.contains(key)) append(key, {});
}

void Ledger::erase_below(const std::string& prefix) {
  const std::lock_guard lock(mutex_);
  for (auto next = entries_.lower_bound(prefix);
       next != entries_.end() && next->first.starts_with(prefix);)
    append(std::string((next++)->first), {});
}

Json Ledger::get(const std::string& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(key);
  return found == entries_.end() ? Json() : Json::from_cbor(text_of(found->second.value));
}

std::vector<uint64_t> Ledger::numbers(const std::string& prefix) const {
  std::vector<uint64_t> found;
  const std::lock_guard lock(mutex_);
  for (auto next = entries_.lower_bound(prefix);
       next != entries_.end() && next->first.starts_with(prefix); ++next)
    found.push_back(std::stoull(next->first.substr(prefix.size())));
  return found;
}

}  // namespace graftfs
