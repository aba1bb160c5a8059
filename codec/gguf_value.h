#pragma once

// The typed values of a GGUF file's keys.

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/bytes.h"
#include "base/json.h"

namespace graftfs {

// With the format's own numbers.
enum class GgufType : uint8_t {
  U8,
  I8,
  U16,
  I16,
  U32,
  I32,
  F32,
  Bool,
  String,
  Array,
  U64,
  I64,
  F64
};

// Such as "u32".
std::string_view gguf_type_name(GgufType type);
// The bytes of one value, and for a string those of its length.
size_t gguf_type_width(GgufType type);

// One value or an array of them, kept as the file holds it. Immutable, and cheap to copy.
class GgufValue {
 public:
  // `elements` are encoded already. Without a count, they are one value.
  GgufValue(GgufType type, std::optional<uint64_t> count, std::string elements);
  // A list makes an array. Throws if a value does not fit the type.
  GgufValue(GgufType type, const Json& value);

  // For an array, this is the type of its elements.
  GgufType type() const { return type_; }
  // Set for an array.
  std::optional<uint64_t> count() const { return count_; }
  const std::shared_ptr<const std::string>& elements() const { return elements_; }
  Json json() const;

  bool operator==(const GgufValue& other) const;

 private:
  GgufType type_;
  std::optional<uint64_t> count_;
  std::shared_ptr<const std::string> elements_;
};

using GgufKeys = std::map<std::string, GgufValue, std::less<>>;

// A key's single value. Null if it is absent or an array.
Json gguf_scalar(const GgufKeys& keys, std::string_view key);

template <typename Number>
void append_gguf_number(std::string& out, Number number) {
  out += text_of(std::as_bytes(std::span(&number, 1)));
}

void append_gguf_string(std::string& out, std::string_view text);

}  // namespace graftfs
