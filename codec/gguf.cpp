#include "codec/gguf.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <unordered_set>
#include <utility>

#include "base/error.h"

namespace graftfs {
namespace {

using ReadAt = std::function<void(uint64_t offset, Bytes out)>;

// No field says how long a header is, so this reads it in growing steps.
class GgufParser {
 public:
  GgufParser(uint64_t file_size, const ReadAt& read) : file_size_(file_size), read_(read) {}

  GgufHeader parse() {
    check_signature();
    const uint64_t tensors = count("tensors", kLeastEntryBytes, kMaxGgufTensors);
    const uint64_t keys = count("keys", kLeastKeyBytes, kMaxGgufKeys);
    GgufHeader header{};
    for (uint64_t i = 0; i < keys; ++i) {
      const std::string key = name("key", kMaxNameBytes);
      GgufValue own = with_context(fmt::format("key '{:.200}'", key), [&] { return value(); });
      if (!header.keys.emplace(key, std::move(own)).second)
        fail("key '{:.200}' appears twice", key);
    }
    const uint64_t alignment = gguf_alignment(header.keys);
    std::unordered_set<std::string> names;
    uint64_t end = 0;
    for (uint64_t i = 0; i < tensors; ++i) {
      HeaderEntry& entry =
          header.entries.emplace_back(HeaderEntry{name("tensor", kMaxGgufNameBytes)});
      if (!names.insert(entry.name).second) fail("tensor '{}' appears twice", entry.name);
      with_context(fmt::format("tensor '{}'", entry.name),
                   [&] { describe(entry, round_up(end, alignment)); });
      if ((end = entry.end) > kMaxBytes) fail("its tensors are over the limit of 1 PiB");
    }
    header.data_start = round_up(position_, alignment);
    if (const uint64_t needed = header.data_start + end; tensors > 0 && needed > file_size_)
      fail("truncated: {} bytes of its tensors are missing; download it again",
           needed - file_size_);
    if (const uint64_t most = header.data_start + round_up(end, alignment); file_size_ > most)
      fail("{} trailing bytes after the last tensor", file_size_ - most);
    return header;
  }

 private:
  static constexpr uint64_t kLeastEntryBytes = 24, kLeastKeyBytes = 13, kFirstRead = 64 * kKiB;

  // The view lasts until the next call.
  std::string_view take(uint64_t length) {
    if (length > file_size_ - position_)
      fail("truncated or damaged: the header runs past the end of the file, from byte {}",
           position_);
    const uint64_t end = position_ + length, known = bytes_.size();
    if (end > kMaxHeaderBytes) fail("the header is over the limit of {} bytes", kMaxHeaderBytes);
    if (end > known) {
      bytes_.resize(std::min(file_size_, std::max({end, 2 * known, kFirstRead})));
      read_(known, std::as_writable_bytes(std::span(bytes_)).subspan(known));
    }
    return std::string_view(bytes_).substr(std::exchange(position_, end), length);
  }

  template <typename Number>
  Number number() {
    Number result{};
    std::memcpy(&result, take(sizeof result).data(), sizeof result);
    return result;
  }

  uint64_t count(std::string_view things, uint64_t least_bytes, uint64_t limit) {
    const auto claimed = number<uint64_t>();
    if (claimed > (file_size_ - position_) / least_bytes)
      fail("truncated or damaged: it claims {} {}, which the file cannot hold", claimed, things);
    if (claimed > limit) fail("it has {} {}, over the limit of {}", claimed, things, limit);
    return claimed;
  }

  std::string name(std::string_view noun, uint64_t limit) {
    const auto length = number<uint64_t>();
    if (length == 0 || length > limit)
      fail("damaged: the {} at byte {} has a name of {} bytes, where 1 to {} are allowed", noun,
           position_ - sizeof length, length, limit);
    return std::string(take(length));
  }

  void check_signature() {
    take(std::min<uint64_t>(file_size_, 64));
    position_ = 0;
    if (!bytes_.starts_with(kGgufMagic)) {
      if (const auto what = impostor(std::string_view(bytes_).substr(0, 64)))
        fail("this is {}", *what);
      if (file_size_ < kGgufMagic.size()) fail("truncated: only {} bytes long", file_size_);
      fail("not GGUF: it does not start with those letters");
    }
    take(kGgufMagic.size());
    const auto version = number<uint32_t>();
    if (version != 0 && version % 0x10000 == 0)
      fail("this GGUF is big-endian, which graftfs does not read");
    if (version != 2 && version != 3)
      fail("this is GGUF version {}; graftfs reads 2 and 3", version);
  }

  GgufType type() {
    const auto code = number<uint32_t>();
    if (code > static_cast<uint32_t>(GgufType::F64)) fail("unknown type of value {}", code);
    return static_cast<GgufType>(code);
  }

  GgufValue value() {
    GgufType own = type();
    std::optional<uint64_t> elements;
    if (own == GgufType::Array) {
      if ((own = type()) == GgufType::Array)
        fail("an array of arrays, which llama.cpp does not read");
      elements = count("elements", gguf_type_width(own), kMaxHeaderBytes);
    }
    const uint64_t start = position_;
    if (own == GgufType::String)
      for (uint64_t i = 0; i < elements.value_or(1); ++i) take(number<uint64_t>());
    else
      take(elements.value_or(1) * gguf_type_width(own));
    return {own, elements, bytes_.substr(start, position_ - start)};
  }

  void describe(HeaderEntry& entry, uint64_t begin) {
    const auto rank = number<uint32_t>();
    if (rank > kMaxGgufRank) fail("it claims {} axes, where {} are allowed", rank, kMaxGgufRank);
    entry.shape.resize(rank);
    for (size_t axis = rank; axis-- > 0;) entry.shape[axis] = number<uint64_t>();
    const auto code = number<uint32_t>();
    const auto* known = std::ranges::find(kGgmlTypes, code, &std::pair<uint32_t, Dtype>::first);
    if (known == kGgmlTypes.end()) fail("unknown ggml type {}", code);
    entry.dtype = known->second;
    entry.begin = number<uint64_t>();
    if (entry.begin != begin)
      fail("its offset is {}, but the tensors before it end at {}", entry.begin, begin);
    entry.end = begin + byte_size(entry.dtype, entry.shape);
  }

  uint64_t file_size_;
  const ReadAt& read_;
  std::string bytes_;
  uint64_t position_ = 0;
};

}  // namespace

GgufHeader parse_gguf(uint64_t file_size, const ReadAt& read) {
  return GgufParser(file_size, read).parse();
}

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
