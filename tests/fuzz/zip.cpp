// The input is a zip file. Nothing outside it may be read, or named as a member's bytes.

#include "codec/zip.h"

#include <algorithm>

#include "tests/fuzz/fuzz.h"

using namespace graftfs;

FUZZ_TARGET(zip) {
  const auto require_inside = [&](uint64_t offset, uint64_t length) {
    require(offset <= input.size() && length <= input.size() - offset);
  };
  const ZipArchive zip(input.size(), [&](uint64_t offset, Bytes out) {
    require_inside(offset, out.size());
    std::ranges::copy(bytes_of(input.substr(offset, out.size())), out.begin());
  });
  for (const auto& [name, member] : zip.members())
    if (member.is_stored) require_inside(zip.data_offset(member), member.size);
}
