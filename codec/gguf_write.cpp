#include <algorithm>
#include <bit>
#include <utility>

#include "base/error.h"
#include "codec/gguf.h"

namespace graftfs {

uint32_t ggml_type_of(Dtype dtype) {
  const auto* found = std::ranges::find(kGgmlTypes, dtype, &std::pair<uint32_t, Dtype>::second);
  if (found == kGgmlTypes.end()) fail("GGUF has no type for {}", dtype_name(dtype));
  return found->first;
}

uint64_t gguf_alignment(const GgufKeys& keys) {
  constexpr uint64_t kUsual = 32, kLargest = kMiB;
  const auto found = keys.find("general.alignment");
  if (found == keys.end()) return kUsual;
  const GgufValue& value = found->second;
  const uint64_t alignment =
      value.type() == GgufType::U32 && !value.count() ? value.json().get<uint64_t>() : 0;
  if (!std::has_single_bit(alignment) || alignment > kLargest)
    fail("general.alignment must be a u32, and a power of two up to {}", kLargest);
  return alignment;
}

GgufHeaderParts write_gguf(const GgufKeys& keys, const std::vector<HeaderEntry>& entries) {
  constexpr uint32_t kVersion = 3;
  constexpr size_t kLeastSharedBytes = 16 * kKiB;
  if (keys.size() > kMaxGgufKeys || entries.size() > kMaxGgufTensors)
    fail("a GGUF file may have {} keys and {} tensors", kMaxGgufKeys, kMaxGgufTensors);
  GgufHeaderParts parts;
  std::string text(kGgufMagic);
  const auto end_part = [&] {
    parts.push_back(std::make_shared<std::string>(std::exchange(text, {})));
  };
  const auto put_type = [&](GgufType type) {
    append_gguf_number(text, static_cast<uint32_t>(type));
  };
  const auto put_key = [&](const std::string& key, const GgufValue& value) {
    if (key.empty()) fail("a key needs a name");
    append_gguf_string(text, key);
    if (value.count()) put_type(GgufType::Array);
    put_type(value.type());
    if (value.count()) append_gguf_number(text, *value.count());
    if (value.elements()->size() < kLeastSharedBytes) {
      text += *value.elements();
    } else {
      end_part();
      parts.push_back(value.elements());
    }
  };

  append_gguf_number(text, kVersion);
  append_gguf_number<uint64_t>(text, entries.size());
  append_gguf_number<uint64_t>(text, keys.size());
  // Some readers look no further than the first key for the architecture.
  for (const bool is_first : {true, false})
    for (const auto& [key, value] : keys)
      if (is_first == (key == kGgufArchitectureKey)) put_key(key, value);
  for (const HeaderEntry& entry : entries) {
    if (entry.name.size() > kMaxGgufNameBytes || entry.shape.size() > kMaxGgufRank)
      fail("tensor '{}': GGUF allows {} bytes in a name, and {} axes", entry.name,
           kMaxGgufNameBytes, kMaxGgufRank);
    append_gguf_string(text, entry.name);
    append_gguf_number(text, static_cast<uint32_t>(entry.shape.size()));
    for (size_t axis = entry.shape.size(); axis-- > 0;) append_gguf_number(text, entry.shape[axis]);
    append_gguf_number(text, ggml_type_of(entry.dtype));
    append_gguf_number(text, entry.begin);
  }
  end_part();
  return parts;
}

}  // namespace graftfs
