#include "overlay/model/quant/module_rules.h"

#include <re2/re2.h>

namespace graftfs {
namespace {

constexpr int64_t kRuleExpressionBytes = int64_t{32} << 20;

std::optional<std::string> expression_of_rule(const std::string& entry, ModuleRules::Style style) {
  if (entry.starts_with("re:")) return entry.substr(3);
  if (style == ModuleRules::Style::Strict || entry.find('*') == std::string::npos)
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
      understood_ = false;
    }
  }
  if (expressions_.empty()) return;
  any_expression_ = compile_rule(alternatives);
  if (!any_expression_) understood_ = false;
}

template <typename Visit>
void ModuleRules::visit_plain_entries(std::string_view module, const Visit& visit) const {
  const auto visit_equal = [&](std::string_view text) {
    for (auto [entry, end] = plain_.equal_range(text); entry != end; ++entry) visit(entry->second);
  };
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

void ModuleRules::mark_covering(std::string_view module, std::vector<bool>& flags) const {
  visit_plain_entries(module, [&](size_t index) { flags[index] = true; });
  if (!rule_matches(any_expression_, module)) return;
  for (const auto& [expression, index] : expressions_)
    if (!flags[index]) flags[index] = rule_matches(expression, module);
}

}  // namespace graftfs
