#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/json.h"

namespace graftfs {

// A value of a recipe is of the wrong kind, or has the wrong keys.
class MalformedValue : public LocatedError {
 public:
  using LocatedError::LocatedError;
};

// A value of a recipe, with its place. An accessor that finds another kind of value throws.
class Node {
 public:
  enum class Kind : uint8_t { Null, Scalar, List, Map };

  // `file` names the text in errors.
  static Node parse(std::string_view yaml, const std::string& file);

  // Makes a string from a command-line value. `place` is the flag.
  static Node of_text(std::string text, const std::string& place);

  // Makes a scalar that is typed as if it stood in YAML without quotes.
  static Node of_plain(std::string text, const std::string& place);
  static Node of_list(std::vector<Node> items, const std::string& place);
  static Node of_map(const std::vector<std::pair<std::string, Node>>& entries,
                     const std::string& place);

  bool is_null() const { return kind_ == Kind::Null; }
  bool is_scalar() const { return kind_ == Kind::Scalar; }
  bool is_list() const { return kind_ == Kind::List; }
  bool is_map() const { return kind_ == Kind::Map; }

  const std::string& text() const;
  bool boolean() const;
  int64_t integer() const;
  double number() const;  // Finite.
  // Returns a list's items. Any other value counts as a list of one.
  std::vector<Node> items() const;

  // Returns a map's keys and values, in order.
  const std::vector<std::pair<Node, Node>>& entries() const;

  // Returns null if the key is absent, or if this is not a map.
  const Node* find(std::string_view key) const;
  const Node& at(std::string_view key) const;

  // Throws unless this is a map with only these keys, suggesting the nearest.
  void allow_keys(const std::vector<std::string_view>& keys) const;

  // Adds a key that this map lacks.
  void add(std::string_view key, Node value);

  Node without(std::string_view key) const;
  Node with_text(std::string text) const;

  // Returns a copy whose errors point to the place of `other`.
  Node placed_at(const Node& other) const;

  // These two visit every key and every scalar value.
  void each_scalar(const std::function<void(const Node&)>& visit) const;
  Node with_scalars(const std::function<Node(const Node&)>& change) const;

  // Quoted scalars stay strings; plain ones are typed as YAML 1.2 types them.
  Json json() const;

  // Returns a place such as "recipe.yaml:12" or "--strip".
  std::string place() const;

  template <typename... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) const {
    throw LocatedError(place() + ": " + fmt::format(format, std::forward<Args>(args)...));
  }
  template <typename... Args>
  [[noreturn]] void refuse_form(fmt::format_string<Args...> format, Args&&... args) const {
    throw MalformedValue(place() + ": " + fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  friend class YamlBuilder;

  Kind kind_ = Kind::Null;
  bool quoted_ = false;
  int line_ = 0;  // From 1; 0 where lines mean nothing.
  std::shared_ptr<const std::string> file_;
  std::string text_;
  std::vector<Node> items_;
  std::vector<std::pair<Node, Node>> entries_;
};

}  // namespace graftfs
