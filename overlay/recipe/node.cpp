#include "overlay/recipe/node.h"

#include <re2/re2.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "base/text.h"
#include "overlay/suggestion.h"

namespace graftfs {
namespace {

// Types an unquoted scalar by YAML 1.2's core schema.
Json typed_scalar(const std::string& text) {
  static const RE2 whole(R"(\+?(-?)0*(\d+))");
  static const RE2 real(R"([-+]?(\.\d+|\d+(\.\d*)?)([eE][-+]?\d+)?)");
  static const RE2 hexadecimal("0x([[:xdigit:]]+)"), octal("0o([0-7]+)");
  static const RE2 infinite(R"([-+]?\.(inf|Inf|INF))");
  if (text == "true" || text == "True" || text == "TRUE") return true;
  if (text == "false" || text == "False" || text == "FALSE") return false;
  if (std::string sign, digits; RE2::FullMatch(text, whole, &sign, &digits))
    return parse_json(sign + digits, text);
  if (uint64_t number = 0; RE2::FullMatch(text, hexadecimal, RE2::Hex(&number)) ||
                           RE2::FullMatch(text, octal, RE2::Octal(&number)))
    return number;
  if (RE2::FullMatch(text, real)) return std::strtod(text.c_str(), nullptr);
  if (RE2::FullMatch(text, infinite)) return text[0] == '-' ? -HUGE_VAL : HUGE_VAL;
  if (text == ".nan" || text == ".NaN" || text == ".NAN") return std::nan("");
  return text;
}

std::string_view variable_hint(std::string_view text) {
  return contains(text, "${") ? "; give it a value with --set or `each`" : "";
}

}  // namespace

Node Node::of_text(std::string text, const std::string& place) {
  Node node;
  node.kind_ = Kind::Scalar;
  node.quoted_ = true;
  node.file_ = std::make_shared<std::string>(place);
  node.text_ = std::move(text);
  return node;
}

Node Node::of_plain(std::string text, const std::string& place) {
  Node node = of_text(std::move(text), place);
  node.quoted_ = false;
  return node;
}

Node Node::of_list(std::vector<Node> items, const std::string& place) {
  Node node = of_text("", place);
  node.kind_ = Kind::List;
  node.items_ = std::move(items);
  return node;
}

Node Node::of_map(const std::vector<std::pair<std::string, Node>>& entries,
                  const std::string& place) {
  Node node = of_text("", place);
  node.kind_ = Kind::Map;
  for (const auto& [key, value] : entries) node.entries_.emplace_back(of_text(key, place), value);
  return node;
}

const std::string& Node::text() const {
  if (is_map())
    refuse_form("expected text but found a map; quote a pattern that holds '{{' or ': '");
  if (is_list()) refuse_form("expected text but found a list");
  if (is_null()) refuse_form("a value is missing");
  return text_;
}

bool Node::boolean() const {
  const std::string word = lower_case(text());
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  refuse_form("expected true or false but found '{}'", text_);
}

int64_t Node::integer() const {
  const Json value = typed_scalar(text());
  if (!value.is_number_integer() ||
      (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX))
    refuse_form("expected a whole number but found '{}'{}", text_, variable_hint(text_));
  return value.get<int64_t>();
}

double Node::number() const {
  const Json value = typed_scalar(text());
  if (!value.is_number() || !std::isfinite(value.get<double>()))
    refuse_form("expected a finite number but found '{}'{}", text_, variable_hint(text_));
  return value.get<double>();
}

std::vector<Node> Node::items() const { return is_list() ? items_ : std::vector<Node>(1, *this); }

const std::vector<std::pair<Node, Node>>& Node::entries() const {
  if (is_scalar()) refuse_form("expected `key: value` pairs but found '{:.80}'", text_);
  if (!is_map())
    refuse_form("expected `key: value` pairs but found {}", is_list() ? "a list" : "nothing");
  return entries_;
}

const Node* Node::find(std::string_view key) const {
  for (const auto& [name, value] : entries_)
    if (name.text_ == key) return &value;
  return nullptr;
}

const Node& Node::at(std::string_view key) const {
  const Node* value = entries().empty() ? nullptr : find(key);
  if (value == nullptr) refuse_form("'{}' is missing", key);
  return *value;
}

void Node::allow_keys(const std::vector<std::string_view>& keys) const {
  for (const auto& [key, value] : entries()) {
    if (std::ranges::find(keys, key.text_) != keys.end()) continue;
    if (entries_.size() == 1 && value.is_null() && key.line_ == line_)
      key.refuse_form("unknown key '{0}'; if that is a pattern, quote it, as in \"{{{0}}}\"",
                      key.text_);
    key.refuse_form("unknown key '{}'{}", key.text_, suggestion(key.text_, keys));
  }
}

void Node::add(std::string_view key, Node value) {
  entries_.emplace_back(of_text(std::string(key), place()), std::move(value));
}

Node Node::without(std::string_view key) const {
  Node rest = *this;
  std::erase_if(rest.entries_, [&](const auto& entry) { return entry.first.text_ == key; });
  return rest;
}

Node Node::with_text(std::string text) const {
  Node changed = *this;
  changed.text_ = std::move(text);
  return changed;
}

Node Node::placed_at(const Node& other) const {
  Node moved = *this;
  moved.file_ = other.file_;
  moved.line_ = other.line_;
  return moved;
}

void Node::each_scalar(const std::function<void(const Node&)>& visit) const {
  if (is_scalar()) visit(*this);
  for (const Node& item : items_) item.each_scalar(visit);
  for (const auto& [key, value] : entries_) {
    visit(key);
    value.each_scalar(visit);
  }
}

Node Node::with_scalars(const std::function<Node(const Node&)>& change) const {
  if (is_scalar()) return change(*this);
  Node changed = Node().placed_at(*this);
  changed.kind_ = kind_;
  for (const Node& item : items_) changed.items_.push_back(item.with_scalars(change));
  std::set<std::string> keys;
  for (const auto& [key, value] : entries_) {
    const Node& name = changed.entries_.emplace_back(change(key), value.with_scalars(change)).first;
    if (!keys.insert(name.text()).second) key.refuse("the key '{}' appears twice", name.text());
  }
  return changed;
}

Json Node::json() const {
  if (is_scalar()) return quoted_ ? Json(text_) : typed_scalar(text_);
  if (is_null()) return nullptr;
  Json value = is_list() ? Json::array() : Json::object();
  for (const Node& item : items_) value.push_back(item.json());
  if (is_map()) {
    // The keys are distinct, so appending saves a search for each.
    Json::object_t::Container& members = value.get_ref<Json::object_t&>();
    members.reserve(entries_.size());
    for (const auto& [key, item] : entries_) members.emplace_back(key.text_, item.json());
  }
  return value;
}

std::string Node::place() const {
  const std::string file = file_ ? *file_ : "recipe";
  return line_ == 0 ? file : fmt::format("{}:{}", file, line_);
}

}  // namespace graftfs
