#pragma once

// The addresses at which this library has put other files' pages. `mremap` must know them, since
// growing such a mapping would show the wrong file. Their number is limited, to stay far below
// vm.max_map_count. Thread-safe and lock-free.

#include <cstdint>

namespace graftfs {

// Of whole pages.
struct Addresses {
  uintptr_t start, end;
};

// False if there is no room for it.
bool add_overlay(Addresses range);
bool has_overlay(Addresses range);
// Call it while the range is still mapped, since another thread may be given it next.
void forget_overlays(Addresses range);
// The overlays in `range` now lie `distance` further on, modulo the address space.
void move_overlays(Addresses range, uintptr_t distance);

}  // namespace graftfs
