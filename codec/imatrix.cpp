#include "codec/imatrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

#include "base/error.h"
#include "codec/gguf.h"

namespace graftfs {
namespace {

using ImatrixRead = std::function<void(uint64_t offset, Bytes out)>;

constexpr std::string_view kSumsEnding = ".in_sum2", kCountsEnding = ".counts";
constexpr std::string_view kHowToMakeImatrix = "llama-imatrix makes one from a model and a text";

// Reads a file from front to back.
class ImatrixCursor {
 public:
  ImatrixCursor(uint64_t size, const ImatrixRead& read) : size_(size), read_(read) {}

  uint64_t left() const { return size_ - offset_; }

  // Returns where the bytes start.
  uint64_t skip(uint64_t length) {
    if (length > left()) fail("truncated: at least {} bytes are missing", length - left());
    return (offset_ += length) - length;
  }

  std::string text(uint64_t length) {
    const uint64_t start = skip(length);
    std::string bytes(length, '\0');
    if (length > 0) read_(start, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  }

  int32_t number() {
    int32_t value = 0;
    read_(skip(sizeof value), std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

  uint64_t number_within(int64_t least, int64_t most, std::string_view what) {
    const int32_t value = number();
    if (value < least || value > most) fail("{} is {}, and not {} to {}", what, value, least, most);
    return static_cast<uint64_t>(value);
  }

 private:
  uint64_t size_, offset_ = 0;
  const ImatrixRead& read_;
};

ImatrixHeader parse_older_imatrix(ImatrixCursor file) {
  ImatrixHeader header;
  std::set<std::string> names;
  const uint64_t count = file.number_within(0, kMaxGgufTensors, "its count of entries");
  while (header.entries.size() < count) {
    const std::string name = file.text(file.number_within(1, kMaxNameBytes, "a name's length"));
    if (!names.insert(name).second) fail("it has two entries for {:.100}", name);
    const int32_t calls = file.number();
    const uint64_t values = file.number_within(1, INT32_MAX, "an entry's count of values");
    const uint64_t begin = file.skip(values * sizeof(float));
    header.entries.push_back(
        {.sums = {name, Dtype::F32, {values}, begin, begin + values * sizeof(float)},
         .count = static_cast<float>(std::max(calls, 1))});
  }
  if (file.left() > 0) header.chunks = static_cast<uint32_t>(std::max(file.number(), 0));
  if (file.left() > 0)
    header.dataset = file.text(file.number_within(0, kMaxNameBytes, "its data set's length"));
  if (file.left() > 0) fail("{} bytes follow its end", file.left());
  return header;
}

HeaderEntry placed_in_file(HeaderEntry entry, uint64_t data_start) {
  entry.begin += data_start;
  entry.end += data_start;
  return entry;
}

ImatrixHeader parse_gguf_imatrix(const GgufHeader& gguf) {
  if (gguf_scalar(gguf.keys, "general.type") != "imatrix")
    fail("this GGUF is a model or an adapter, and not an imatrix; {}", kHowToMakeImatrix);
  std::map<std::string_view, std::array<const HeaderEntry*, 2>> pairs;
  for (const HeaderEntry& entry : gguf.entries) {
    const std::string_view name = entry.name;
    const bool is_counts = name.ends_with(kCountsEnding);
    if (!is_counts && !name.ends_with(kSumsEnding)) continue;
    if (entry.dtype != Dtype::F32) fail("{} is {}, and not F32", name, dtype_name(entry.dtype));
    pairs[name.substr(0, name.rfind('.'))][is_counts ? 1 : 0] = &entry;
  }
  ImatrixHeader header;
  for (const auto& [name, pair] : pairs) {
    const auto [sums, counts] = pair;
    if (sums == nullptr || counts == nullptr)
      fail("it has no {}{}", name, sums == nullptr ? kSumsEnding : kCountsEnding);
    const uint64_t values = element_count(sums->shape), shares = element_count(counts->shape);
    if (values == 0 || shares == 0 || values % shares != 0)
      fail("{} has {} counts for {} sums", name, shares, values);
    header.entries.push_back(
        {placed_in_file(
             {std::string(name), Dtype::F32, {shares, values / shares}, sums->begin, sums->end},
             gguf.data_start),
         gguf.data_start + counts->begin, shares});
  }
  if (const auto sets = gguf.keys.find("imatrix.datasets");
      sets != gguf.keys.end() && sets->second.type() == GgufType::String &&
      sets->second.count() > 0U)
    header.dataset = sets->second.json().front().get<std::string>();
  if (const Json chunks = gguf_scalar(gguf.keys, "imatrix.chunk_count"); chunks.is_number_integer())
    header.chunks = chunks.get<uint32_t>();
  return header;
}

// Only a stack of experts has more than one vector.
bool may_be_importances(const HeaderEntry& entry) {
  const Shape& shape = entry.shape;
  const bool is_stack = std::ranges::any_of(
      std::array{"expert", "moe", "switch_", "_exps"},
      [&](const char* word) { return entry.name.find(word) != std::string::npos; });
  return shape.size() == 1 || (shape.size() == 2 && (shape[0] == 1 || is_stack));
}

ImatrixHeader parse_safetensors_imatrix(ImatrixCursor file, uint64_t header_bytes) {
  const uint64_t data_start = file.skip(sizeof header_bytes) + sizeof header_bytes + header_bytes;
  const std::string json = file.text(header_bytes);
  ImatrixHeader header{.is_of_llama_cpp = false};
  for (const HeaderEntry& entry : parse_header(json, file.left()).entries) {
    if (!may_be_importances(entry) || !is_plain_float(entry.dtype))
      fail(
          "{:.100} is {} {}, as in a model or an adapter; an imatrix has a vector of BF16, F16 or "
          "F32 for each weight",
          entry.name, dtype_name(entry.dtype), shape_text(entry.shape));
    header.entries.push_back({placed_in_file(entry, data_start)});
  }
  return header;
}

ImatrixHeader parse_any_imatrix(uint64_t file_size, const ImatrixRead& read) {
  constexpr uint64_t kFirstBytes = 64;
  const ImatrixCursor file(file_size, read);
  const std::string start = ImatrixCursor(file).text(std::min(file_size, kFirstBytes));
  if (start.starts_with(kGgufMagic)) return parse_gguf_imatrix(parse_gguf(file_size, read));
  // Safetensors starts with a length of 64 bits, and the older form with two of 32.
  std::array<uint32_t, 2> numbers{};
  if (start.size() > sizeof numbers) {
    std::memcpy(numbers.data(), start.data(), sizeof numbers);
    if (numbers[1] == 0 && start[sizeof numbers] == '{')
      return parse_safetensors_imatrix(file, header_length(bytes_of(start), file_size));
    if (numbers[0] <= kMaxGgufTensors && numbers[1] > 0 && numbers[1] <= kMaxNameBytes)
      return parse_older_imatrix(file);
  }
  if (const auto what = impostor(start); what && !start.starts_with("PK"))
    fail("this is {}", *what);
  fail("this is not an imatrix, in one of llama.cpp's forms or as safetensors; {}",
       kHowToMakeImatrix);
}

}  // namespace

ImatrixHeader parse_imatrix(uint64_t file_size, const ImatrixRead& read) {
  ImatrixHeader header = parse_any_imatrix(file_size, read);
  if (header.entries.empty()) fail("this imatrix has no entries");
  return header;
}

bool mean_importances(ConstBytes sums, ConstBytes count, Bytes out) {
  const auto is_sound = [](float value) { return std::isfinite(value) && value >= 0; };
  float divisor = 0;
  std::memcpy(&divisor, count.data(), sizeof divisor);
  bool are_sound = is_sound(divisor);
  divisor = std::round(divisor);
  for (size_t at = 0; at < sums.size(); at += sizeof(float)) {
    float value = 0;
    std::memcpy(&value, &sums[at], sizeof value);
    value = divisor > 0 ? value / divisor : 1;
    are_sound &= is_sound(value);
    std::memcpy(&out[at], &value, sizeof value);
  }
  return are_sound;
}

}  // namespace graftfs
