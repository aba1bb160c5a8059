#include "codec/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <optional>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "base/json_string.h"

namespace graftfs {
namespace {

constexpr size_t kMaxHeaderNesting = 100;
constexpr size_t kMaxMetadataKeys = 100'000;

// Turns the parser's events into calls that know their depth. A DOM of a large header would
// cost several times its text.
class EventReader : public nlohmann::json_sax<nlohmann::json> {
 public:
  void read(std::string_view json) {
    // The parser would take a NUL for the end of the text.
    if (json.find('\0') != std::string_view::npos) fail("invalid JSON: it holds a NUL byte");
    nlohmann::json::sax_parse(json, static_cast<json_sax*>(this));
  }

 protected:
  enum class Event : uint8_t { Null, Count, Text, Other, Object, List };

  // `depth` is the number of containers around the value, and `keys_[depth - 1]` its key.
  virtual void on_value(Event event, size_t depth) = 0;
  virtual void on_close(size_t /*depth*/) {}

  std::vector<std::string> keys_;
  std::string text_;
  uint64_t count_ = 0;

 private:
  bool emit(Event event) {
    if (keys_.empty() && event != Event::Object) fail("the JSON is not an object");
    on_value(event, keys_.size());
    return true;
  }
  bool open(Event event) {
    emit(event);
    if (keys_.size() == kMaxHeaderNesting) fail("JSON nested over {} deep", kMaxHeaderNesting);
    keys_.emplace_back();
    return true;
  }
  bool close() {
    keys_.pop_back();
    on_close(keys_.size());
    return true;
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
    keys_.back() = value;
    return true;
  }
  bool start_object(size_t /*size*/) override { return open(Event::Object); }
  bool start_array(size_t /*size*/) override { return open(Event::List); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }
  bool parse_error(size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    fail("invalid JSON at byte {}", position);
  }
};

class HeaderReader final : public EventReader {
 public:
  Header header;

 private:
  bool in_metadata() const { return keys_[0] == "__metadata__"; }

  void on_value(Event event, size_t depth) override {
    if (depth == 0) return;
    if (in_metadata()) return on_metadata(event, depth);
    if (depth == 1) {
      if (event != Event::Object) refuse("its entry is not an object");
      dtype_.reset();
      shape_.reset();
      offsets_.reset();
    } else if (keys_[1] == "dtype") {
      if (event != Event::Text) refuse("its dtype is not text");
      dtype_ = parse_dtype(text_);
      if (!dtype_ || is_block_type(*dtype_)) refuse(fmt::format("unknown dtype '{:.40}'", text_));
    } else if (keys_[1] == "shape") {
      on_list(shape_, event, depth);
    } else if (keys_[1] == "data_offsets") {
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
      list.emplace();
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
  using Visit = std::function<void(std::string&&, const std::string&)>;
  explicit IndexReader(const Visit& visit) : visit_(visit) {}
  bool has_map = false;

 private:
  void on_value(Event event, size_t depth) override {
    if (depth == 0 || keys_[0] != "weight_map") return;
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
  std::ranges::stable_sort(entries, {}, [](const auto& e) { return std::pair(e.begin, e.end); });
  std::unordered_set<std::string_view> names(entries.size());
  for (const HeaderEntry& entry : entries)
    if (!names.insert(entry.name).second) fail("tensor '{}' is in the header twice", entry.name);
  check_tiling(entries, data_size);
  return std::move(reader.header);
}

void parse_index(std::string_view json,
                 const std::function<void(std::string&&, const std::string&)>& visit) {
  IndexReader reader(visit);
  reader.read(json);
  if (!reader.has_map) fail("it has no weight_map");
}

void append_header_entry(std::string& out, std::string_view name, Dtype dtype, const Shape& shape,
                         uint64_t begin, uint64_t end) {
  append_json_string(out, name);
  out.append(R"(:{"dtype":")").append(dtype_name(dtype)).append(R"(","shape":[)");
  for (size_t axis = 0; axis < shape.size(); ++axis)
    out.append(axis == 0 ? "" : ",").append(fmt::format_int(shape[axis]).c_str());
  out.append(R"(],"data_offsets":[)").append(fmt::format_int(begin).c_str());
  out.append(",").append(fmt::format_int(end).c_str()).append("]}");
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
  thread_local std::string entry;
  entry = ",";
  append_header_entry(entry, name, dtype, shape, file_size, file_size);
  return entry.size();
}

}  // namespace graftfs
