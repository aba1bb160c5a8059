// The input is a GGUF file. Whatever is accepted must lie inside it, and survive being written
// again.

#include "codec/gguf.h"

#include <algorithm>

#include "tests/fuzz/fuzz.h"

using namespace graftfs;

namespace {

// Past its end, `start` reads as zeros.
GgufHeader parse_file(std::string_view start, uint64_t size) {
  return parse_gguf(size, [&](uint64_t offset, Bytes out) {
    require(offset + out.size() <= size);
    std::ranges::fill(out, std::byte{0});
    std::ranges::copy(bytes_of(start.substr(std::min(offset, start.size()), out.size())),
                      out.begin());
  });
}

}  // namespace

FUZZ_TARGET(gguf) {
  const GgufHeader header = parse_file(input, input.size());
  uint64_t end = 0;
  for (const HeaderEntry& entry : header.entries) {
    require(entry.begin >= end && entry.end - entry.begin == byte_size(entry.dtype, entry.shape));
    end = entry.end;
    require(header.data_start + end <= input.size());
  }
  for (const auto& [key, value] : header.keys)
    require(value.json().size() == value.count().value_or(1));

  const GgufHeader again = must_accept([&] {
    std::string text;
    for (const auto& part : write_gguf(header.keys, header.entries)) text += *part;
    return parse_file(text, header.data_start + end);
  });
  require(again.keys == header.keys && again.data_start == header.data_start);
  require(
      std::ranges::equal(header.entries, again.entries, [](const auto& first, const auto& second) {
        return first.name == second.name && first.dtype == second.dtype &&
               first.shape == second.shape;
      }));
}
