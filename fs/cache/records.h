#pragma once

// The small files of the cache. Any of them may be damaged, so parsing never throws.

#include <optional>
#include <string>

#include "base/digest.h"

namespace graftfs {

// The checksum covers the bytes and where they belong. It is never 0, which stands for a missing
// checksum.
uint64_t placed_checksum(const Digest& key, uint64_t offset, ConstBytes bytes);

struct EntryRecord {
  std::string kind = "unknown", label;
  uint64_t reserved = 0;
};

std::string encode_entry_record(const EntryRecord& record);
EntryRecord decode_entry_record(std::string_view text);

std::string encode_note(const Digest& key, std::string_view note);
std::optional<std::string> decode_note(const Digest& key, std::string_view text);

}  // namespace graftfs
