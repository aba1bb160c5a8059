#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "base/json.h"

namespace graftfs {

// Takes a report piece by piece.
using TextSink = std::function<void(std::string_view)>;

// Writes one JSON object as it goes, since a tree of every tensor would not fit in memory.
// Inside a list, keys are ignored.
class JsonWriter {
 public:
  explicit JsonWriter(TextSink sink) : sink_(std::move(sink)) {}

  void open_object(std::string_view key = {}) { open(key, '{', '}'); }
  void open_list(std::string_view key) { open(key, '[', ']'); }
  void close();

  // Writes the value on one line.
  void put(std::string_view key, const Json& value);
  void append(const Json& value) { put({}, value); }

  // Writes the value indented. It may hold numbers that only parse_json reads, such as NaN.
  void put_document(std::string_view key, const Json& value);

  // Closes whatever is open.
  void finish();

 private:
  void open(std::string_view key, char opener, char closer);
  void start_entry(std::string_view key);
  void start_line();

  TextSink sink_;
  std::string text_ = "{", closers_ = "}";
  bool has_entries_ = false;
};

}  // namespace graftfs
