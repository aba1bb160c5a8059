// The input is an imatrix in any form. The sums and counts of each entry must lie inside it.

#include "codec/imatrix.h"

#include <algorithm>

#include "tests/fuzz/fuzz.h"

using namespace graftfs;

FUZZ_TARGET(imatrix) {
  const ImatrixHeader header = parse_imatrix(input.size(), [&](uint64_t offset, Bytes out) {
    require(offset + out.size() <= input.size());
    std::ranges::copy(bytes_of(input.substr(offset, out.size())), out.begin());
  });
  for (const ImatrixHeader::Entry& entry : header.entries) {
    const HeaderEntry& sums = entry.sums;
    require(sums.end <= input.size() && sums.end - sums.begin == byte_size(sums.dtype, sums.shape));
    require(entry.counts_begin + entry.counts * sizeof(float) <= input.size());
  }
}
