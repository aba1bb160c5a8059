// The input is a shard. Whatever is accepted must tile the file, and survive being written again.

#include "codec/safetensors.h"
#include "tests/fuzz/fuzz.h"

using namespace graftfs;

FUZZ_TARGET(header) {
  // Text alone counts as a header, so that a mutation need not keep the length right.
  constexpr uint64_t kDataOfBareHeader = 16;
  std::string_view json = input;
  uint64_t data_size = kDataOfBareHeader;
  if (!input.starts_with('{')) {
    const uint64_t length = header_length(bytes_of(input.substr(0, 64)), input.size());
    require(length <= input.size() - sizeof length);
    json = input.substr(sizeof length, length);
    data_size = input.size() - sizeof length - length;
  }
  const Header header = parse_header(json, data_size);

  HeaderWriter writer(header.metadata);
  uint64_t end = 0;
  for (const HeaderEntry& entry : header.entries) {
    require(entry.begin == end && entry.end - entry.begin == byte_size(entry.dtype, entry.shape));
    end = entry.end;
    writer.add(entry.name, entry.dtype, entry.shape);
  }
  require(end == data_size);
  const Header again = must_accept(
      [&] { return parse_header(std::move(writer).finish().substr(sizeof end), data_size); });
  require(again.metadata == header.metadata && again.entries.size() == header.entries.size());
  for (size_t i = 0; i < again.entries.size(); ++i) {
    const HeaderEntry &first = header.entries[i], &second = again.entries[i];
    require(first.name == second.name && first.dtype == second.dtype &&
            first.shape == second.shape);
  }
}
