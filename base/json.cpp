#include "base/json.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <unordered_map>

#include "base/error.h"
#include "base/json_string.h"

namespace graftfs {
namespace {

// With a limit on bytes alone, "[0,0,...]" could still take gigabytes.
constexpr size_t kMaxJsonValues = 4'000'000;

// Python's NaN and Infinity are not JSON. Each is overwritten with a padded `0`, which leaves
// error positions as they are, and remembered by its place among the numbers.
struct NonFinite {
  std::string text;  // Empty if there is none of them.
  std::unordered_map<size_t, double> by_number;
};

NonFinite mask_non_finite(std::string_view source) {
  NonFinite masked;
  size_t numbers = 0;
  for (size_t i = 0; i < source.size();) {
    if (source[i] == '"') {
      for (++i; i < source.size() && source[i] != '"'; ++i)
        if (source[i] == '\\') ++i;
      ++i;
      continue;
    }
    const size_t end = std::min(source.find_first_of(" \t\r\n,:[]{}\"", i), source.size());
    const std::string_view word = source.substr(i, end - i);
    if (word == "NaN" || word == "Infinity" || word == "-Infinity") {
      if (masked.text.empty()) masked.text = source;
      masked.by_number[numbers++] = word == "NaN" ? NAN : word[0] == '-' ? -INFINITY : INFINITY;
      masked.text.replace(i, word.size(), word.size(), ' ')[i] = '0';
    } else if (word.find_first_of("-0123456789") == 0) {
      ++numbers;
    }
    i = std::max(end, i + 1);
  }
  return masked;
}

// The library's own builders take quadratic time: one on ordered objects, and the one with a
// callback on lists of objects.
class JsonBuilder final : public nlohmann::json_sax<Json> {
 public:
  JsonBuilder(const NonFinite& masked, const JsonSieve& sieve) : masked_(masked), sieve_(sieve) {}
  Json take() { return std::move(root_); }

 private:
  struct Open {
    bool is_object;
    std::vector<Json> values;
    std::vector<std::string> keys;
  };

  bool put(Json value) {
    if (sieve_ && sieve_(path_, value)) return true;
    if (++values_ > kMaxJsonValues) fail("it holds over {} values", kMaxJsonValues);
    if (open_.empty()) {
      root_ = std::move(value);
    } else {
      if (open_.back().is_object) open_.back().keys.push_back(path_.back());
      open_.back().values.push_back(std::move(value));
    }
    return true;
  }
  bool put_number(Json value) {
    const auto special = masked_.by_number.find(numbers_++);
    return put(special == masked_.by_number.end() ? std::move(value) : Json(special->second));
  }
  bool begin(bool is_object) {
    if (open_.size() == kMaxNesting) fail("it is nested over {} deep", kMaxNesting);
    open_.push_back({is_object, {}, {}});
    path_.emplace_back();
    return true;
  }
  Open end() {
    Open done = std::move(open_.back());
    open_.pop_back();
    path_.pop_back();
    return done;
  }

  bool null() override { return put(nullptr); }
  bool boolean(bool value) override { return put(value); }
  bool number_integer(int64_t value) override { return put_number(value); }
  bool number_unsigned(uint64_t value) override { return put_number(value); }
  bool number_float(double value, const std::string& text) override {
    if (text.find_first_of(".eE") != std::string::npos) return put_number(value);
    // An integer past 64 bits keeps its digits, as a binary value.
    return put_number(Json::binary({text.begin(), text.end()}));
  }
  bool string(std::string& value) override { return put(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool key(std::string& value) override {
    path_.back() = value;
    return true;
  }
  bool start_object(size_t /*size*/) override { return begin(true); }
  bool start_array(size_t /*size*/) override { return begin(false); }
  bool end_array() override { return put(end().values); }
  bool end_object() override {
    Open done = end();
    Json object = Json::object();
    Json::object_t::Container& members = object.get_ref<Json::object_t&>();
    members.reserve(done.keys.size());
    std::unordered_map<std::string_view, size_t> places;
    for (size_t i = 0; i < done.keys.size(); ++i) {
      // As in Python, a repeated key keeps its first place and its last value.
      const auto [place, is_new] = places.emplace(done.keys[i], members.size());
      if (is_new) members.emplace_back(done.keys[i], nullptr);
      members[place->second].second = std::move(done.values[i]);
    }
    return put(std::move(object));
  }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    fail("invalid JSON: {:.200}", describe(error));
  }

  const NonFinite& masked_;
  const JsonSieve& sieve_;
  std::vector<Open> open_;
  std::vector<std::string> path_;  // The last key of each open value.
  Json root_;
  size_t numbers_ = 0, values_ = 0;
};

void append_json(std::string& out, const Json& value, size_t indent) {
  if (value.is_string()) {
    append_json_string(out, value.get_ref<const std::string&>());
  } else if (value.is_binary()) {
    out.append(value.get_binary().begin(), value.get_binary().end());
  } else if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    const auto number = value.get<double>();
    out += std::isnan(number) ? "NaN" : number < 0 ? "-Infinity" : "Infinity";
  } else if (!value.is_structured() || value.empty()) {
    out += value.dump();
  } else {
    out += value.is_object() ? '{' : '[';
    for (auto item = value.begin(); item != value.end(); ++item) {
      out.append(item == value.begin() ? "\n" : ",\n").append(indent + 2, ' ');
      if (value.is_object()) {
        append_json_string(out, item.key());
        out += ": ";
      }
      append_json(out, *item, indent + 2);
    }
    out.append("\n").append(indent, ' ').append(value.is_object() ? "}" : "]");
  }
}

// A key may itself hold dots, as the per-module keys of a quantization config do. So this takes
// the longest start of `path` that `holder` has, or else its first word, and returns the rest too.
std::pair<std::string, std::optional<std::string_view>> first_key(const Json& holder,
                                                                  std::string_view path) {
  std::string key(path);
  while (key.find('.') != std::string::npos && !holder.contains(key)) key.resize(key.rfind('.'));
  if (key.size() == path.size()) return {key, std::nullopt};
  return {key, path.substr(key.size() + 1)};
}

}  // namespace

Json parse_json(std::string_view text, std::string_view where, const JsonSieve& sieve) {
  return with_context(where, [&] {
    if (text.size() > kMaxJsonBytes) fail("larger than the limit of {} bytes", kMaxJsonBytes);
    if (text.find('\0') != std::string_view::npos) fail("not UTF-8 text; save it as UTF-8");
    const NonFinite masked = mask_non_finite(text);
    JsonBuilder builder(masked, sieve);
    Json::sax_parse(masked.text.empty() ? text : std::string_view(masked.text),
                    static_cast<nlohmann::json_sax<Json>*>(&builder));
    return builder.take();
  });
}

std::string dump_json(const Json& value) {
  std::string out;
  append_json(out, value, 0);
  return out + "\n";
}

const Json* find_path(const Json& root, std::string_view path) {
  const auto [key, rest] = first_key(root, path);
  const auto inner = root.find(key);
  if (inner == root.end()) return nullptr;
  return rest ? find_path(*inner, *rest) : &*inner;
}

bool same_json(const Json& left, const Json& right) {
  if (left.is_array() && right.is_array()) return std::ranges::equal(left, right, same_json);
  if (!left.is_object() || !right.is_object())
    return left == right || dump_json(left) == dump_json(right);
  std::map<std::string_view, const Json*> values;
  for (const auto& [key, value] : right.get_ref<const Json::object_t&>()) values[key] = &value;
  return left.size() == right.size() &&
         std::ranges::all_of(left.get_ref<const Json::object_t&>(), [&](const auto& entry) {
           const auto found = values.find(entry.first);
           return found != values.end() && same_json(entry.second, *found->second);
         });
}

const Json& value_at(const Json& root, std::string_view path) {
  static const Json absent;
  const Json* value = find_path(root, path);
  return value != nullptr ? *value : absent;
}

std::string text_at(const Json& root, std::string_view path) {
  const Json& value = value_at(root, path);
  return value.is_string() ? value.get<std::string>() : std::string();
}

Json& make_path(Json& root, std::string_view path) {
  if (static_cast<size_t>(std::ranges::count(path, '.')) >= kMaxNesting)
    fail("the key '{:.80}' is nested over {} deep", path, kMaxNesting);
  Json* place = &root;
  for (std::optional<std::string_view> left = path; left;) {
    if (!place->is_object() && !place->is_null())
      fail("cannot set '{}': what would hold '{}' is not an object", path, *left);
    const auto [key, rest] = first_key(*place, *left);
    place = &(*place)[key];
    left = rest;
  }
  return *place;
}

void drop_path(Json& root, std::string_view path) {
  const auto [key, rest] = first_key(root, path);
  if (!root.contains(key)) return;
  if (rest) return drop_path(root[key], *rest);
  root.erase(key);
}

}  // namespace graftfs
