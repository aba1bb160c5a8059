#include "fs/cache/records.h"

#include <fmt/core.h>
#include <xxhash.h>
// This gives the same hashes, with the widest vectors that the CPU has.
#if __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

#include "base/json.h"
#include "codec/dtype.h"

namespace graftfs {

uint64_t placed_checksum(const Digest& key, uint64_t offset, ConstBytes bytes) {
  const uint64_t seed = XXH3_64bits_withSeed(key.data(), key.size(), offset);
  return std::max<uint64_t>(1, XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed));
}

std::string encode_entry_record(const EntryRecord& record) {
  return dump_json({{"kind", record.kind}, {"label", record.label}, {"reserved", record.reserved}});
}

EntryRecord decode_entry_record(std::string_view text) {
  try {
    const Json record = parse_json(text, "entry.json");
    const Json& reserved = record.at("reserved");
    if (!reserved.is_number_unsigned() || reserved.get<uint64_t>() > kMaxBytes) return {};
    return {record.at("kind").get<std::string>(), record.at("label").get<std::string>(),
            reserved.get<uint64_t>()};
  } catch (const std::exception&) {
    return {};
  }
}

std::string encode_note(const Digest& key, std::string_view note) {
  return fmt::format("{:016x}\n{}", placed_checksum(key, 0, bytes_of(note)), note);
}

std::optional<std::string> decode_note(const Digest& key, std::string_view text) {
  const std::string_view note = text.substr(text.find('\n') + 1);
  return encode_note(key, note) == text ? std::optional(std::string(note)) : std::nullopt;
}

}  // namespace graftfs
