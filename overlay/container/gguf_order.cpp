#include "overlay/container/gguf_order.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "base/text.h"
#include "overlay/container/safetensors_shards.h"

namespace graftfs {
namespace {

constexpr size_t kMostStartsTried = 8;

// A phase is an offset modulo a page.
struct Phased {
  uint64_t bytes, step;          // `step` is what the tensor adds to the phase.
  std::optional<uint64_t> home;  // The phase at which it is shared.
};

using Sequence = std::vector<size_t>;
using BytesByPhase = std::map<uint64_t, uint64_t>;

auto largest_first(const BytesByPhase& bytes) {
  std::vector<std::pair<uint64_t, uint64_t>> sorted(bytes.begin(), bytes.end());
  std::ranges::stable_sort(sorted, std::greater(), &std::pair<uint64_t, uint64_t>::second);
  return sorted;
}

// For each phase at which the data could start, returns how many bytes would be shared.
BytesByPhase shared_by_start(const std::vector<Phased>& items, const Sequence& sequence) {
  BytesByPhase shared;
  uint64_t phase = 0;
  for (const size_t index : sequence) {
    if (const auto home = items[index].home)
      shared[(*home - phase) % kPageBytes] += items[index].bytes;
    phase += items[index].step;
  }
  return shared;
}

// Places every tensor whose home is the current phase. Tensors without a home, such as norms, then
// serve as spacers to reach a phase where others wait.
class PhaseWalk {
 public:
  explicit PhaseWalk(const std::vector<Phased>& items) : items_(items), is_placed_(items.size()) {
    // A tensor that changes the phase goes after the tensors that keep it.
    for (const bool keeps_phase : {true, false}) {
      for (size_t index = 0; index < items.size(); ++index) {
        const Phased& item = items[index];
        if ((item.step == 0) != keeps_phase) continue;
        if (item.home)
          waiting_[*item.home].push_back(index);
        else if (!keeps_phase)
          spacers_[item.step].push_back(index);
      }
    }
  }

  Sequence from(uint64_t start) && {
    phase_ = start;
    while (!waiting_.empty() &&
           (waiting_.contains(phase_) || step_towards_waiting() || give_up_smallest()))
      if (waiting_.contains(phase_)) place_first(waiting_, phase_);
    for (size_t index = 0; index < items_.size(); ++index)
      if (!is_placed_[index]) sequence_.push_back(index);
    return std::move(sequence_);
  }

 private:
  using Queues = std::map<uint64_t, std::deque<size_t>>;

  void place_first(Queues& queues, uint64_t key) {
    std::deque<size_t>& queue = queues.at(key);
    const size_t index = queue.front();
    queue.pop_front();
    if (queue.empty()) queues.erase(key);
    sequence_.push_back(index);
    is_placed_[index] = true;
    phase_ = (phase_ + items_[index].step) % kPageBytes;
  }

  // Searches breadth first, for the fewest spacers.
  bool step_towards_waiting() {
    std::map<uint64_t, std::vector<uint64_t>> ways{{phase_, {}}};
    for (std::deque<uint64_t> open{phase_}; !open.empty() && effort_ > 0; open.pop_front()) {
      const std::vector<uint64_t>& way = ways.at(open.front());
      if (waiting_.contains(open.front())) {
        for (const uint64_t step : way) place_first(spacers_, step);
        return true;
      }
      for (const auto& [step, spacers] : spacers_) {
        effort_ -= std::ssize(way) + 1;
        const uint64_t next = (open.front() + step) % kPageBytes;
        if (ways.contains(next) || std::ranges::count(way, step) >= std::ssize(spacers)) continue;
        (ways[next] = way).push_back(step);
        open.push_back(next);
      }
    }
    return false;
  }

  // Turns the smallest waiting tensor that changes the phase into a spacer.
  bool give_up_smallest() {
    std::optional<size_t> smallest;
    for (const auto& [home, queue] : waiting_) {
      effort_ -= std::ssize(queue);
      for (const size_t index : queue)
        if (items_[index].step != 0 && (!smallest || items_[index].bytes < items_[*smallest].bytes))
          smallest = index;
    }
    if (!smallest || effort_ <= 0) return false;
    const Phased& item = items_[*smallest];
    std::erase(waiting_.at(*item.home), *smallest);
    if (waiting_.at(*item.home).empty()) waiting_.erase(*item.home);
    spacers_[item.step].push_back(*smallest);
    return true;
  }

  const std::vector<Phased>& items_;
  Queues waiting_, spacers_;  // By home, and by step.
  std::vector<bool> is_placed_;
  Sequence sequence_;
  uint64_t phase_ = 0;
  // Bounds the search far above a real model's need. Past it, the other tensors keep their order.
  int64_t effort_ = 5'000'000;
};

}  // namespace

void sort_for_gguf(std::vector<SharedTensor>& tensors) {
  std::ranges::sort(tensors, natural_less, &NamedTensor::name);
  sort_by_source(tensors);
}

GgufOrder order_for_sharing(std::vector<SharedTensor> tensors, uint64_t alignment) {
  sort_for_gguf(tensors);
  std::vector<Phased> items;
  BytesByPhase by_home;
  uint64_t sharable = 0;
  for (const SharedTensor& entry : tensors) {
    const Data& data = *entry->tensor.data();
    Phased& item =
        items.emplace_back(Phased{data.size(), round_up(data.size(), alignment) % kPageBytes});
    if (const auto span = data.as_span();
        span && span->length >= kLeastSharedBytes && span->offset % alignment == 0) {
      item.home = span->offset % kPageBytes;
      by_home[*item.home] += item.bytes;
      sharable += item.bytes;
    }
  }
  if (sharable == 0) return {std::move(tensors), std::nullopt};

  Sequence best(items.size());
  std::iota(best.begin(), best.end(), 0);
  auto [start, shared] = largest_first(shared_by_start(items, best)).front();
  const auto homes = largest_first(by_home);
  for (size_t i = 0; i < std::min(homes.size(), kMostStartsTried) && shared < sharable; ++i) {
    Sequence walked = PhaseWalk(items).from(homes[i].first);
    if (const uint64_t bytes = shared_by_start(items, walked)[homes[i].first]; bytes > shared)
      std::tie(best, start, shared) = std::tuple(std::move(walked), homes[i].first, bytes);
  }
  GgufOrder order{{}, start};
  for (const size_t index : best) order.tensors.push_back(std::move(tensors[index]));
  return order;
}

}  // namespace graftfs
