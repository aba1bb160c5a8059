#include "codec/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <nlohmann/json.hpp>
#include <optional>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "base/json_string.h"

namespace graftfs {
namespace {

using namespace std::string_view_literals;

constexpr size_t kMaxHeaderNesting = 100;
constexpr size_t kMaxMetadataKeys = 100'000;

// Turns JSON into calls that know their depth. A DOM of a large header would cost several times
// its text.
//
// Most headers have only objects, lists, plain strings and counts, which are read here several
// times faster than by the library. At anything else, such as an escape or a mistake, the library
// reads the text from its start, and the events that have been handled are left out.
class EventReader : public nlohmann::json_sax<nlohmann::json> {
 public:
  void read(std::string_view json) {
    // The library would take a NUL for the end of the text.
    if (json.find('\0') != std::string_view::npos) fail("invalid JSON: it holds a NUL byte");
    rest_ = json;
    if (read_plain_value() && peek() == '\0') return;
    repeats_ = handled_;
    nlohmann::json::sax_parse(json, static_cast<json_sax*>(this));
  }

 protected:
  enum class Event : uint8_t { Null, Count, Text, Other, Object, List, Key, Close };

  // `depth` is the number of containers around the value, and `keys_[depth - 1]` its key.
  virtual void on_value(Event event, size_t depth) = 0;
  virtual void on_close(size_t /*depth*/) {}

  std::vector<std::string> keys_;
  std::string_view text_;
  uint64_t count_ = 0;

 private:
  bool emit(Event event) {
    if (repeats_ > 0) {
      --repeats_;
      return true;
    }
    ++handled_;
    if (event == Event::Key) {
      keys_.back() = text_;
    } else if (event == Event::Close) {
      keys_.pop_back();
      on_close(keys_.size());
    } else {
      if (keys_.empty() && event != Event::Object) fail("the JSON is not an object");
      on_value(event, keys_.size());
      if (event != Event::Object && event != Event::List) return true;
      if (keys_.size() == kMaxHeaderNesting) fail("JSON nested over {} deep", kMaxHeaderNesting);
      keys_.emplace_back();
    }
    return true;
  }

  // Skips spaces, and returns the next byte, or NUL at the end.
  char peek() {
    for (; !rest_.empty(); rest_.remove_prefix(1))
      if (const char c = rest_[0]; c != ' ' && c != '\n' && c != '\t' && c != '\r') return c;
    return '\0';
  }
  bool take(char mark) {
    if (peek() != mark) return false;
    rest_.remove_prefix(1);
    return true;
  }

  // These return false where the library must take over.
  bool read_plain_value() {
    if (take('{')) return read_plain_items(Event::Object, '}');
    if (take('[')) return read_plain_items(Event::List, ']');
    return peek() == '"' ? read_plain_string(Event::Text) : read_plain_count();
  }
  bool read_plain_items(Event event, char closing) {
    emit(event);
    if (take(closing)) return emit(Event::Close);
    do {
      if (event == Event::Object && !(read_plain_string(Event::Key) && take(':'))) return false;
      if (!read_plain_value()) return false;
    } while (take(','));
    return take(closing) && emit(Event::Close);
  }
  bool read_plain_string(Event event) {
    if (!take('"')) return false;
    text_ = rest_.substr(0, plain_json_length(rest_));
    rest_.remove_prefix(text_.size());
    return rest_.starts_with('"') && take('"') && emit(event);
  }
  bool read_plain_count() {
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), count_);
    const size_t digits = end - rest_.data();
    if (error != std::errc() || (digits > 1 && rest_[0] == '0')) return false;
    rest_.remove_prefix(digits);
    const char next = peek();
    return (next == ',' || next == ']' || next == '}') && emit(Event::Count);
  }

  bool null() override { return emit(Event::Null); }
  bool boolean(bool /*value*/) override { return emit(Event::Other); }
  bool number_integer(int64_t /*value*/) override { return emit(Event::Other); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return emit(Event::Other);
  }
  bool binary(binary_t& /*value*/) override { return emit(Event::Other); }
  bool number_unsigned(uint64_t value) override {
    count_ = value;
    return emit(Event::Count);
  }
  bool string(std::string& value) override {
    text_ = value;
    return emit(Event::Text);
  }
  bool key(std::string& value) override {
    text_ = value;
    return emit(Event::Key);
  }
  bool start_object(size_t /*size*/) override { return emit(Event::Object); }
  bool start_array(size_t /*size*/) override { return emit(Event::List); }
  bool end_object() override { return emit(Event::Close); }
  bool end_array() override { return emit(Event::Close); }
  bool parse_error(size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    fail("invalid JSON at byte {}", position);
  }

  std::string_view rest_;
  size_t handled_ = 0, repeats_ = 0;
};

class HeaderReader final : public EventReader {
 public:
  Header header;

 private:
  bool in_metadata() const { return keys_[0] == "__metadata__"sv; }

  void on_value(Event event, size_t depth) override {
    if (depth == 0) return;
    if (in_metadata()) return on_metadata(event, depth);
    if (depth == 1) {
      if (event != Event::Object) refuse("its entry is not an object");
      dtype_.reset();
      shape_.reset();
      offsets_.reset();
    } else if (keys_[1] == "dtype"sv) {
      if (event != Event::Text) refuse("its dtype is not text");
      dtype_ = parse_dtype(text_);
      if (!dtype_ || is_block_type(*dtype_)) refuse(fmt::format("unknown dtype '{:.40}'", text_));
    } else if (keys_[1] == "shape"sv) {
      on_list(shape_, event, depth);
    } else if (keys_[1] == "data_offsets"sv) {
      on_list(offsets_, event, depth);
    }
  }

  void on_metadata(Event event, size_t depth) {
    if (depth == 1 && (event == Event::Null || event == Event::Object)) return;
    if (depth == 1 || event != Event::Text) fail("__metadata__ must be an object of strings");
    header.metadata[keys_[1]] = text_;
    if (header.metadata.size() > kMaxMetadataKeys)
      fail("__metadata__ has over {} keys", kMaxMetadataKeys);
  }

  void on_list(std::optional<Shape>& list, Event event, size_t depth) {
    if (depth == 2 && event == Event::List) {
      list.emplace().reserve(2);
    } else if (depth == 3 && event == Event::Count) {
      if (list->size() == kMaxRank)
        refuse(fmt::format("{} has over {} numbers", keys_[1], kMaxRank));
      list->push_back(count_);
    } else {
      refuse(keys_[1] + " is not a list of whole numbers from 0 to 2^64 - 1");
    }
  }

  void on_close(size_t depth) override {
    if (depth != 1 || in_metadata()) return;
    if (keys_[0].size() > kMaxNameBytes)
      refuse(fmt::format("its name is longer than {} bytes", kMaxNameBytes));
    if (!dtype_ || !shape_ || !offsets_ || offsets_->size() != 2)
      refuse("it needs a dtype, a shape and two data_offsets");
    const uint64_t begin = offsets_->front(), end = offsets_->back();
    uint64_t size = 0;
    try {
      size = byte_size(*dtype_, *shape_);
    } catch (const Error& error) {
      refuse(error.what());
    }
    if (end < begin || end - begin != size) {
      refuse(fmt::format("{} {} takes {} bytes, but its offsets are {} and {}", dtype_name(*dtype_),
                         shape_text(*shape_), size, begin, end));
    }
    header.entries.push_back({keys_[0], *dtype_, std::move(*shape_), begin, end});
  }

  [[noreturn]] void refuse(std::string_view cause) const {
    fail("tensor '{:.200}': {}", keys_[0], cause);
  }

  std::optional<Dtype> dtype_;
  std::optional<Shape> shape_, offsets_;
};

class IndexReader final : public EventReader {
 public:
  using Visit = std::function<void(std::string&&, std::string_view)>;
  explicit IndexReader(const Visit& visit) : visit_(visit) {}
  bool has_map = false;

 private:
  void on_value(Event event, size_t depth) override {
    if (depth == 0 || keys_[0] != "weight_map"sv) return;
    if (event != (depth == 1 ? Event::Object : Event::Text))
      fail("weight_map must map tensor names to file names");
    if (depth == 1 && std::exchange(has_map, true)) fail("it has weight_map twice");
    if (depth == 2) visit_(std::string(keys_[1]), text_);
  }

  const Visit& visit_;
};

void check_tiling(const std::vector<HeaderEntry>& entries, uint64_t data_size) {
  uint64_t cursor = 0;
  for (const HeaderEntry& entry : entries) {
    if (entry.begin > cursor)
      fail("a gap of {} bytes before tensor '{}'", entry.begin - cursor, entry.name);
    if (entry.begin < cursor)
      fail("tensor '{}' overlaps the one before it by {} bytes", entry.name, cursor - entry.begin);
    if (entry.end > data_size) {
      fail("truncated: {} bytes are missing, from tensor '{}' on; download it again",
           entries.back().end - data_size, entry.name);
    }
    cursor = entry.end;
  }
  if (cursor != data_size) fail("{} trailing bytes after the last tensor", data_size - cursor);
}

constexpr size_t kLengthBytes = sizeof(uint64_t);

// Calls `text` and `number` with the pieces that follow the name in a header's entry.
void spell_entry(Dtype dtype, const Shape& shape, uint64_t begin, uint64_t end, const auto& text,
                 const auto& number) {
  text(R"(:{"dtype":")"sv);
  text(dtype_name(dtype));
  text(R"(","shape":[)"sv);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (axis > 0) text(","sv);
    number(shape[axis]);
  }
  text(R"(],"data_offsets":[)"sv);
  number(begin);
  text(","sv);
  number(end);
  text("]}"sv);
}

constexpr size_t kMaxDigits = 20;

size_t digit_count(uint64_t number) {
  size_t digits = 1;
  for (uint64_t power = 10; digits < kMaxDigits && number >= power; power *= 10) ++digits;
  return digits;
}

}  // namespace

std::optional<std::string_view> impostor(std::string_view start) {
  if (start.starts_with(kLfsPointerStart))
    return "a Git LFS pointer, not the weights; fetch them with `git lfs pull`";
  const size_t first = start.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  if (first != std::string_view::npos && start[first] == '<')
    return "an HTML page, not the weights; fetch them with `hf download`, or from a /resolve/ URL";
  if (start.starts_with("PK\x03\x04")) return "a zip or PyTorch file, whose name should end in .pt";
  if (start.starts_with("GGUF")) return "a GGUF file, whose name should end in .gguf";
  return std::nullopt;
}

uint64_t header_length(ConstBytes start, uint64_t file_size) {
  uint64_t length = UINT64_MAX;
  if (start.size() >= sizeof length) std::memcpy(&length, start.data(), sizeof length);
  if (length > kMaxHeaderBytes) {
    if (const auto what = impostor(text_of(start))) fail("this is {}", *what);
    if (start.size() < sizeof length) fail("truncated: only {} bytes long", file_size);
    fail("not safetensors: its header would be {} bytes, over the format's limit of {}", length,
         kMaxHeaderBytes);
  }
  if (length > file_size - sizeof length) {
    fail("truncated: {} bytes of the header are missing; download it again",
         length - (file_size - sizeof length));
  }
  return length;
}

Header parse_header(std::string_view json, uint64_t data_size) {
  HeaderReader reader;
  reader.read(json);
  auto& entries = reader.header.entries;
  const auto place = [](const HeaderEntry& entry) { return std::pair(entry.begin, entry.end); };
  if (!std::ranges::is_sorted(entries, {}, place)) std::ranges::stable_sort(entries, {}, place);
  std::unordered_set<std::string_view> names(entries.size());
  for (const HeaderEntry& entry : entries)
    if (!names.insert(entry.name).second) fail("tensor '{}' is in the header twice", entry.name);
  check_tiling(entries, data_size);
  return std::move(reader.header);
}

void parse_index(std::string_view json,
                 const std::function<void(std::string&&, std::string_view)>& visit) {
  IndexReader reader(visit);
  reader.read(json);
  if (!reader.has_map) fail("it has no weight_map");
}

void append_header_entry(std::string& out, std::string_view name, Dtype dtype, const Shape& shape,
                         uint64_t begin, uint64_t end) {
  append_json_string(out, name);
  // Making room once is far quicker than appending each piece.
  const size_t size = out.size();
  size_t room = size;
  spell_entry(
      dtype, shape, begin, end, [&](std::string_view text) { room += text.size(); },
      [&](uint64_t) { room += kMaxDigits; });
  out.resize(room);
  char* next = out.data() + size;
  spell_entry(
      dtype, shape, begin, end,
      [&](std::string_view text) { next += text.copy(next, text.size()); },
      [&](uint64_t number) { next = std::to_chars(next, next + kMaxDigits, number).ptr; });
  out.resize(next - out.data());
}

HeaderWriter::HeaderWriter(const Metadata& metadata) : text_(kLengthBytes, '\0') {
  text_ += '{';
  if (metadata.empty()) return;
  text_ += R"("__metadata__":{)";
  for (const auto& [key, value] : metadata) {
    append_json_string(text_, key);
    text_ += ':';
    append_json_string(text_, value);
    text_ += ',';
  }
  text_.back() = '}';
}

void HeaderWriter::add(std::string_view name, Dtype dtype, const Shape& shape) {
  if (text_.back() != '{') text_ += ',';
  const uint64_t begin = data_size_;
  data_size_ += byte_size(dtype, shape);
  append_header_entry(text_, name, dtype, shape, begin, data_size_);
}

std::string HeaderWriter::finish(uint64_t modulus, uint64_t remainder) && {
  text_ += '}';
  text_.append((modulus + remainder - text_.size() % modulus) % modulus, ' ');
  const uint64_t length = text_.size() - kLengthBytes;
  if (length > kMaxHeaderBytes)
    fail("a header of {} bytes is over the format's limit of {}", length, kMaxHeaderBytes);
  std::memcpy(text_.data(), &length, kLengthBytes);
  return std::move(text_);
}

uint64_t HeaderWriter::entry_bound(std::string_view name, Dtype dtype, const Shape& shape,
                                   uint64_t file_size) {
  uint64_t size = 1 + json_string_size(name);  // With the comma before it.
  spell_entry(
      dtype, shape, file_size, file_size, [&](std::string_view text) { size += text.size(); },
      [&](uint64_t number) { size += digit_count(number); });
  return size;
}

}  // namespace graftfs
