#include "cli/placeholders.h"

#include "base/error.h"
#include "base/json.h"
#include "base/json_string.h"

namespace graftfs {
namespace {

// An empty object is the placeholder itself.
bool is_filled_json(std::string_view text) try {
  const Json value = parse_json(text, "");
  return value.is_structured() && !value.empty();
} catch (const Error&) {
  return false;
}

// Where the word's JSON starts, or else its size.
size_t start_of_json(std::string_view word) {
  if (is_filled_json(word)) return 0;
  const size_t equals = word.find('=');
  return equals != word.npos && is_filled_json(word.substr(equals + 1)) ? equals + 1 : word.size();
}

}  // namespace

CommandLine with_folder(const std::vector<std::string>& words, const std::string& folder) {
  std::string quoted;
  append_json_string(quoted, folder);
  const std::string escaped = quoted.substr(1, quoted.size() - 2);
  CommandLine line;
  for (const std::string_view word : words) {
    std::string& result = line.words.emplace_back();
    const size_t json = start_of_json(word);
    bool is_in_string = false;
    for (size_t at = 0, taken = 0; at < word.size(); at += taken) {
      const std::string_view rest = word.substr(at);
      const bool is_text = at < json || is_in_string;
      if (is_text && rest.starts_with("{{}}")) {
        taken = 4;
        result += "{}";
      } else if (is_text && rest.starts_with("{}")) {
        taken = 2;
        result += at < json ? folder : escaped;
        line.names_folder = true;
      } else {
        taken = is_in_string && rest[0] == '\\' ? 2 : 1;
        result += rest.substr(0, taken);
        if (at >= json && rest[0] == '"') is_in_string = !is_in_string;
      }
    }
  }
  return line;
}

}  // namespace graftfs
