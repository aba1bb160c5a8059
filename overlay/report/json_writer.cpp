#include "overlay/report/json_writer.h"

#include <utility>

#include "base/bytes.h"

namespace graftfs {
namespace {

// The output is ASCII, so that no name can send escapes to a terminal. Names need not be UTF-8.
std::string json_line(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace

void JsonWriter::start_line() { text_.append("\n").append(2 * closers_.size(), ' '); }

void JsonWriter::start_entry(std::string_view key) {
  if (text_.size() > 64 * kKiB) sink_(std::exchange(text_, {}));
  if (std::exchange(has_entries_, true)) text_ += ',';
  start_line();
  if (closers_.back() == '}') text_.append(json_line(key)).append(": ");
}

void JsonWriter::open(std::string_view key, char opener, char closer) {
  start_entry(key);
  text_ += opener;
  closers_ += closer;
  has_entries_ = false;
}

void JsonWriter::close() {
  const char closer = closers_.back();
  closers_.pop_back();
  if (std::exchange(has_entries_, true)) start_line();
  text_ += closer;
}

void JsonWriter::put(std::string_view key, const Json& value) {
  start_entry(key);
  text_ += json_line(value);
}

void JsonWriter::put_document(std::string_view key, const Json& value) {
  start_entry(key);
  std::string document = dump_json(value);
  document.pop_back();
  for (const char character : document) {
    if (character == '\n')
      start_line();
    else
      text_ += character;
  }
}

void JsonWriter::finish() {
  while (!closers_.empty()) close();
  sink_(std::exchange(text_, {}) + '\n');
}

}  // namespace graftfs
