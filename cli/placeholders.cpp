#include "cli/placeholders.h"

#include "base/error.h"
#include "base/json.h"
#include "base/json_string.h"
#include "base/text.h"

namespace graftfs {
namespace {

// An empty object is the placeholder itself.
bool is_filled_json(std::string_view text) try {
  const Json value = parse_json(text, "");
  return value.is_structured() && !value.empty();
} catch (const Error&) {
  return false;
}

// How much of the text is an object or list that starts it, or 0.
size_t length_of_json(std::string_view text) {
  if (!text.starts_with('{') && !text.starts_with('[')) return 0;
  size_t end = 0, depth = 0;
  for (bool is_in_string = false; end < text.size() && (end == 0 || depth > 0); ++end) {
    if (is_in_string && text[end] == '\\')
      ++end;
    else if (text[end] == '"')
      is_in_string = !is_in_string;
    else if (!is_in_string && contains("{[", text.substr(end, 1)))
      ++depth;
    else if (!is_in_string && contains("}]", text.substr(end, 1)))
      --depth;
  }
  return is_filled_json(text.substr(0, end)) ? end : 0;
}

}  // namespace

CommandLine with_folder(const std::vector<std::string>& words, const std::string& folder) {
  std::string quoted;
  append_json_string(quoted, folder);
  const std::string escaped = quoted.substr(1, quoted.size() - 2);
  CommandLine line;
  for (const std::string_view word : words) {
    std::string& result = line.words.emplace_back();
    bool is_in_string = false;
    for (size_t at = 0, taken = 0, json_end = 0; at < word.size(); at += taken) {
      const std::string_view rest = word.substr(at);
      // In the middle of other text, [{}] is the folder in brackets.
      if (at >= json_end && (!rest.starts_with("[{}]") || at == 0 || word[at - 1] == '='))
        json_end = at + length_of_json(rest);
      const bool is_json = at < json_end;
      if ((!is_json || is_in_string) && rest.starts_with("{{}}")) {
        taken = 4;
        result += "{}";
      } else if ((!is_json || is_in_string) && rest.starts_with("{}")) {
        taken = 2;
        result += is_json ? escaped : folder;
        line.names_folder = true;
      } else {
        taken = is_in_string && rest[0] == '\\' ? 2 : 1;
        result += rest.substr(0, taken);
        if (is_json && rest[0] == '"') is_in_string = !is_in_string;
      }
    }
  }
  return line;
}

}  // namespace graftfs
