#include "base/ranges.h"

#include <algorithm>

#include "base/bytes.h"

namespace graftfs {

uint64_t total_length(const Ranges& ranges) {
  uint64_t total = 0;
  for (const ByteRange& range : ranges) total += range.length;
  return total;
}

Ranges merged(std::vector<ByteRange> ranges) {
  std::ranges::sort(ranges, {}, &ByteRange::offset);
  Ranges joined;
  for (const ByteRange& range : ranges) {
    if (joined.empty() || range.offset > end_of(joined.back())) joined.push_back(range);
    joined.back().length = std::max(joined.back().length, end_of(range) - joined.back().offset);
  }
  return joined;
}

Ranges clip(const Ranges& ranges, ByteRange window) {
  Ranges parts;
  auto range = std::ranges::upper_bound(ranges, window.offset, {}, end_of);
  for (; range != ranges.end() && range->offset < end_of(window); ++range) {
    const uint64_t start = std::max(range->offset, window.offset);
    parts.push_back({start, std::min(end_of(*range), end_of(window)) - start});
  }
  return parts;
}

std::vector<Ranges> group_into_requests(const Ranges& ranges, uint64_t max_span, uint64_t spare) {
  constexpr uint64_t kMaxGap = 256 * kKiB;
  std::vector<Ranges> requests;
  for (ByteRange rest : ranges) {
    while (rest.length > 0) {
      const ByteRange part{rest.offset, std::min(rest.length, max_span)};
      rest = {end_of(part), rest.length - part.length};
      if (!requests.empty()) {
        Ranges& last = requests.back();
        const uint64_t gap = part.offset - end_of(last.back());
        if (gap <= std::min(spare, kMaxGap) && end_of(part) - last.front().offset <= max_span) {
          spare -= gap;
          last.push_back(part);
          continue;
        }
      }
      requests.push_back({part});
    }
  }
  return requests;
}

}  // namespace graftfs
