#pragma once

// Lists of byte ranges. Every list is sorted and disjoint.

#include <cstdint>
#include <vector>

namespace graftfs {

struct ByteRange {
  uint64_t offset, length;
};

using Ranges = std::vector<ByteRange>;

inline uint64_t end_of(const ByteRange& range) { return range.offset + range.length; }
uint64_t total_length(const Ranges& ranges);

// Sorts ranges that may overlap, and joins those that touch.
Ranges merged(std::vector<ByteRange> ranges);

// The parts of `ranges` that lie in `window`.
Ranges clip(const Ranges& ranges, ByteRange window);

// Shares `ranges` out among requests that span at most `max_span` bytes. A request also runs
// across short gaps, which cost less than a round trip, until `spare` bytes are spent on them.
std::vector<Ranges> group_into_requests(const Ranges& ranges, uint64_t max_span, uint64_t spare);

}  // namespace graftfs
