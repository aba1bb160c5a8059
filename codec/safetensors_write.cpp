#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_string.h"
#include "codec/safetensors.h"

namespace graftfs {
namespace {

constexpr size_t kLengthBytes = sizeof(uint64_t);

}  // namespace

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
