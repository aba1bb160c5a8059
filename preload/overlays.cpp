#include "preload/overlays.h"

#include <algorithm>
#include <array>
#include <atomic>

namespace graftfs {
namespace {

// A slot is one word, so that it changes at once: the first page and then the count, or 0.
constexpr unsigned kPageBits = 12, kCountBits = 28;
constinit std::array<std::atomic<uint64_t>, 4096> overlay_slots{};
constinit std::atomic<size_t> used_slots = 0;  // No later one has ever been filled.

uint64_t packed(Addresses range) {
  if (range.start >= range.end) return 0;
  return range.start >> kPageBits << kCountBits | (range.end - range.start) >> kPageBits;
}

Addresses unpacked(uint64_t slot) {
  const uintptr_t start = slot >> kCountBits << kPageBits;
  return {start, start + (slot % (uint64_t{1} << kCountBits) << kPageBits)};
}

Addresses overlap(Addresses one, Addresses other) {
  return {std::max(one.start, other.start), std::min(one.end, other.end)};
}

// Takes `range` out of every overlay, and gives each part that was taken to `take`.
void cut_out(Addresses range, const auto& take) {
  for (size_t index = 0; index < used_slots; ++index) {
    for (uint64_t slot = overlay_slots[index]; packed(overlap(unpacked(slot), range)) != 0;) {
      const Addresses whole = unpacked(slot), cut = overlap(whole, range);
      const uint64_t before = packed({whole.start, cut.start}),
                     after = packed({cut.end, whole.end});
      // Without room for both ends the middle stays listed, which only makes mremap more careful.
      const bool splits = before != 0 && after != 0;
      if ((splits && !add_overlay(unpacked(after))) ||
          overlay_slots[index].compare_exchange_strong(slot, before != 0 ? before : after)) {
        take(cut);
        break;
      }
    }
  }
}

}  // namespace

bool add_overlay(Addresses range) {
  const uint64_t slot = packed(range);
  if (unpacked(slot).start != range.start || unpacked(slot).end != range.end) return false;
  for (size_t index = 0; index < overlay_slots.size(); ++index) {
    if (uint64_t free = 0; !overlay_slots[index].compare_exchange_strong(free, slot)) continue;
    for (size_t used = used_slots; used <= index;)
      used_slots.compare_exchange_weak(used, index + 1);
    return true;
  }
  return false;
}

bool has_overlay(Addresses range) {
  return std::any_of(overlay_slots.begin(), overlay_slots.begin() + used_slots,
                     [&](uint64_t slot) { return packed(overlap(unpacked(slot), range)) != 0; });
}

void forget_overlays(Addresses range) {
  cut_out(range, [](Addresses /*cut*/) {});
}

void move_overlays(Addresses range, uintptr_t distance) {
  cut_out(range, [&](Addresses cut) { add_overlay({cut.start + distance, cut.end + distance}); });
}

}  // namespace graftfs
