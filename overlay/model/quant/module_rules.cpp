#include "overlay/model/quant/module_rules.h"

#include <re2/re2.h>

namespace graftfs {
namespace {

constexpr int64_t kRuleExpressionBytes = int64_t{32} << 20;

std::optional<std::string> expression_of_rule(const std::string& entry, ModuleRules::Style style) {
  if (entry.starts_with("re:")) return entry.substr(3);
  if (style != ModuleRules::Style::Loose || entry.find('*') == std::string::npos)
    return std::nullopt;
  std::string body = RE2::QuoteMeta(entry);
  RE2::GlobalReplace(&body, R"(\\\*)", ".*");
  // transformers reads ".*" as an expression and ModelOpt as a dot and a wildcard.
  RE2::GlobalReplace(&body, R"(^\\\.\.\*)", ".*");
  return R"((?:.*\.)?)" + body + R"((?:\.|$))";
}

std::shared_ptr<const RE2> compile_rule(const std::string& expression) {
  RE2::Options options(RE2::Quiet);
  options.set_never_capture(true);
  options.set_max_mem(kRuleExpressionBytes);
  auto compiled = std::make_shared<const RE2>("^(?:" + expression + ")", options);
  return compiled->ok() ? compiled : nullptr;
}

bool rule_matches(const std::shared_ptr<const RE2>& expression, std::string_view module) {
  return expression && RE2::PartialMatch({module.data(), module.size()}, *expression);
}

}  // namespace

ModuleRules::ModuleRules(const std::vector<std::string>& entries, Style style) : style_(style) {
  std::string alternatives;
  for (size_t index = 0; index < entries.size(); ++index) {
    const auto expression = expression_of_rule(entries[index], style);
    if (!expression) {
      plain_.emplace(entries[index], index);
    } else if (Expression compiled = compile_rule(*expression)) {
      expressions_.emplace_back(std::move(compiled), index);
      alternatives += (alternatives.empty() ? "(?:" : "|(?:") + *expression + ")";
    } else {
      not_understood_.push_back(index);
    }
  }
  understood_ = not_understood_.empty();
  if (expressions_.empty()) return;
  any_expression_ = compile_rule(alternatives);
  if (!any_expression_) understood_ = false;
}

template <typename Visit>
void ModuleRules::visit_plain_entries(std::string_view module, const Visit& visit) const {
  const auto visit_equal = [&](std::string_view text) {
    for (auto [entry, end] = plain_.equal_range(text); entry != end; ++entry) visit(entry->second);
  };
  if (style_ == Style::Substring) {
    for (size_t start = 0; start < module.size(); ++start) {
      for (size_t length = 1; start + length <= module.size(); ++length) {
        const std::string_view text = module.substr(start, length);
        const auto next = plain_.lower_bound(text);
        if (next == plain_.end() || !next->first.starts_with(text)) break;
        visit_equal(text);
      }
    }
    return;
  }
  visit_equal(module);
  if (style_ == Style::Strict || plain_.empty()) return;
  for (size_t dot = module.find('.'); dot != std::string_view::npos;
       dot = module.find('.', dot + 1)) {
    visit_equal(module.substr(0, dot));
    visit_equal(module.substr(dot + 1));
  }
}

bool ModuleRules::covers(std::string_view module) const {
  bool found = false;
  visit_plain_entries(module, [&](size_t) { found = true; });
  return found || rule_matches(any_expression_, module);
}

std::vector<size_t> ModuleRules::covering(std::string_view module) const {
  std::vector<size_t> found;
  visit_plain_entries(module, [&](size_t index) { found.push_back(index); });
  if (any_expression_ && !rule_matches(any_expression_, module)) return found;
  for (const auto& [expression, index] : expressions_)
    if (rule_matches(expression, module)) found.push_back(index);
  return found;
}

void ModuleRules::mark_covering(std::string_view module, std::vector<bool>& flags) const {
  for (const size_t index : covering(module)) flags[index] = true;
}

}  // namespace graftfs
