#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace re2 {
class RE2;
}

namespace graftfs {

// A list from a quantization config that picks modules by name: an ignore list, or targets.
class ModuleRules {
 public:
  enum class Style : uint8_t {
    Strict,    // A whole name, or `re:` and an expression anchored at the start.
    Loose,     // The first or last components of a name, with `*` for any text.
    Substring  // Any part of a name.
  };

  ModuleRules(const std::vector<std::string>& entries, Style style);

  bool names(std::string_view module) const { return plain_.contains(module); }
  bool covers(std::string_view module) const;

  // Returns the places of the entries that cover the module.
  std::vector<size_t> covering(std::string_view module) const;

  // Sets the flag of each entry that covers the module.
  void mark_covering(std::string_view module, std::vector<bool>& flags) const;

  // Returns false if an expression needs Python's regex features. Such an entry covers nothing.
  bool understood() const { return understood_; }
  const std::vector<size_t>& not_understood() const { return not_understood_; }

 private:
  using Expression = std::shared_ptr<const re2::RE2>;

  template <typename Visit>
  void visit_plain_entries(std::string_view module, const Visit& visit) const;

  Style style_;
  std::multimap<std::string, size_t, std::less<>> plain_;
  std::vector<std::pair<Expression, size_t>> expressions_;
  Expression any_expression_;  // Matches in one pass, however long the list is.
  std::vector<size_t> not_understood_;
  bool understood_ = true;
};

}  // namespace graftfs
