#include "overlay/model/pattern.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include "base/error.h"
#include "base/fold.h"
#include "codec/safetensors.h"

namespace graftfs {
namespace {

constexpr std::string_view kExpressionPrefix = "re:";
constexpr size_t kMaxPatternBytes = 16 * kKiB;

std::shared_ptr<const RE2> compile_expression(const std::string& expression,
                                              const std::string& pattern) {
  RE2::Options options;
  options.set_log_errors(false);
  options.set_dot_nl(true);
  auto compiled = std::make_shared<RE2>(expression, options);
  if (!compiled->ok()) fail("pattern '{}': {}", pattern, compiled->error());
  return compiled;
}

// Returns the text between the brace at `open` and the next closing brace.
std::string_view braced_field(std::string_view text, size_t open) {
  const size_t close = text.find('}', open);
  if (close == std::string_view::npos) fail("'{}' has a '{{' that is never closed", text);
  return text.substr(open + 1, close - open - 1);
}

// Rewrites each quoted "[0-3,7]" in `expression` as alternatives. Returns "" if there is none.
std::string with_number_sets(std::string_view expression) {
  static const RE2 set(R"((?s)(.*?)\\\[((?:\d|\\[-,.])+)\\\])");
  re2::StringPiece rest(expression.data(), expression.size());
  std::string result;
  bool found = false;
  for (std::string before, inside; RE2::Consume(&rest, set, &before, &inside);) {
    std::string text = inside;
    std::erase(text, '\\');
    const std::vector<std::string> numbers = unfold_numbers(text);
    found |= !numbers.empty();
    result += numbers.empty() ? fmt::format(R"({}\[{}\])", before, inside)
                              : fmt::format("{}(?:{})#", before, fmt::join(numbers, "|"));
  }
  if (!found) return {};
  result.append(rest.data(), rest.size());
  // A star beside a set takes no digit of the number. Quoted text has no bare `#`.
  RE2::GlobalReplace(&result, R"(\)#\(\.\*\))", R"()((?:\\D.*)?))");
  RE2::GlobalReplace(&result, R"(\(\.\*\)\(\?:)", R"(((?:.*\\D)?)(?:)");
  RE2::GlobalReplace(&result, R"(\)#)", ")");
  return result;
}

int64_t apply_operator(int64_t value, char operation, int64_t operand) {
  if (operation == '/') return value / operand;
  if (operation == '%') return value % operand;
  int64_t result = 0;
  const bool overflow = operation == '*'   ? __builtin_mul_overflow(value, operand, &result)
                        : operation == '+' ? __builtin_add_overflow(value, operand, &result)
                                           : __builtin_sub_overflow(value, operand, &result);
  if (overflow) fail("the arithmetic of a template overflows");
  return result;
}

}  // namespace

Pattern::Pattern(std::string text) : text_(std::move(text)) {
  if (text_.size() > kMaxPatternBytes) fail("a pattern is over {} bytes long", kMaxPatternBytes);
  if (text_.starts_with(kExpressionPrefix)) {
    expression_ = compile_expression(text_.substr(kExpressionPrefix.size()), text_);
    return;
  }
  static const RE2 identifier(R"([A-Za-z_]\w*)");
  std::string expression;
  for (size_t i = 0; i < text_.size(); ++i) {
    if (text_[i] == '*') {
      expression += "(.*)";
      slots_.emplace_back();
    } else if (text_[i] == '{') {
      const std::string name(braced_field(text_, i));
      if (!RE2::FullMatch(name, identifier))
        fail("pattern '{}': '{{{}}}' is not a name; for alternatives use a list or re:", text_,
             name);
      expression += "([^.]+)";
      slots_.push_back(name);
      i += name.size() + 1;
    } else {
      expression += RE2::QuoteMeta({&text_[i], 1});
    }
  }
  if (!slots_.empty()) expression_ = compile_expression(expression, text_);
  if (text_.find('[') == std::string::npos) return;
  if (const std::string ranged = with_number_sets(expression); !ranged.empty())
    ranged_ = compile_expression(ranged, text_);
}

bool Pattern::matches(std::string_view name) const { return match(name).has_value(); }

std::optional<Captures> Pattern::match(std::string_view name) const {
  auto captures = match_by(expression_.get(), name);
  return captures || !ranged_ ? captures : match_by(ranged_.get(), name);
}

std::optional<Captures> Pattern::match_by(const RE2* expression, std::string_view name) const {
  if (expression == nullptr) return name == text_ ? std::optional(Captures{}) : std::nullopt;
  const re2::StringPiece whole(name.data(), name.size());
  // Most names do not match, and saying so is many times faster than capturing.
  if (!RE2::FullMatch(whole, *expression)) return std::nullopt;
  std::vector<re2::StringPiece> groups(expression->NumberOfCapturingGroups() + 1);
  expression->Match(whole, 0, whole.size(), RE2::ANCHOR_BOTH, groups.data(),
                    static_cast<int>(groups.size()));
  Captures captures;
  for (size_t i = 1; i < groups.size(); ++i) {
    std::string kept(groups[i]);
    if (slots_.empty()) {
      captures.groups.push_back(std::move(kept));
    } else if (slots_[i - 1].empty()) {
      captures.stars.push_back(std::move(kept));
    } else if (captures.named.emplace(slots_[i - 1], kept).first->second != kept) {
      return std::nullopt;  // A name that is used twice must keep the same text.
    }
  }
  for (const auto& [group_name, number] : expression->NamedCapturingGroups())
    captures.named[group_name] = captures.groups[number - 1];
  return captures;
}

Template::Template(std::string text) : text_(std::move(text)) {
  if (text_.size() > kMaxPatternBytes) fail("a template is over {} bytes long", kMaxPatternBytes);
  size_t stars = 0;
  for (size_t i = 0; i < text_.size(); ++i) {
    if (text_[i] == '*') {
      tokens_.push_back({.kind = Token::Kind::Star, .index = stars++});
    } else if (text_[i] == '\\' && text_[i + 1] >= '1' && text_[i + 1] <= '9') {
      tokens_.push_back(
          {.kind = Token::Kind::Group, .index = static_cast<size_t>(text_[++i] - '1')});
    } else if (text_[i] == '{') {
      const std::string_view field = braced_field(text_, i);
      tokens_.push_back(parse_field(field));
      i += field.size() + 1;
    } else {
      if (tokens_.empty() || tokens_.back().kind != Token::Kind::Literal)
        tokens_.push_back({.kind = Token::Kind::Literal});
      tokens_.back().text += text_[i];
    }
  }
}

Template::Token Template::parse_field(std::string_view field) {
  static const RE2 form(R"( *([A-Za-z_]\w*)((?: *[-+*/%] *\d{1,9})*) *(?::0(\d{1,2})d?)?)");
  static const RE2 term(R"( *(.) *(\d+))");
  Token token{.kind = Token::Kind::Named};
  std::string terms, width;
  if (!RE2::FullMatch({field.data(), field.size()}, form, &token.text, &terms, &width))
    fail("'{{{}}}' is not of the form {{x}}, {{x-1}} or {{x-1:02}}", field);
  token.width = width.empty() ? 0 : std::stoul(width);
  re2::StringPiece rest(terms);
  char operation = 0;
  for (int64_t operand = 0; RE2::Consume(&rest, term, &operation, &operand);) {
    if (operand == 0 && (operation == '/' || operation == '%'))
      fail("'{{{}}}' divides by zero", field);
    token.arithmetic.emplace_back(operation, operand);
  }
  return token;
}

std::string Template::expand_named(const Token& token, const Captures& captures) const {
  const auto kept = captures.named.find(token.text);
  if (kept == captures.named.end())
    fail("template '{}' uses {{{}}}, which its pattern lacks", text_, token.text);
  if (token.arithmetic.empty() && token.width == 0) return kept->second;
  static const RE2 digits(R"((\d+))");
  int64_t value = 0;
  if (!RE2::FullMatch(kept->second, digits, &value))
    fail("template '{}' needs a number for {{{}}} but has '{}'", text_, token.text, kept->second);
  for (const auto& [operation, operand] : token.arithmetic)
    value = apply_operator(value, operation, operand);
  if (value < 0) fail("template '{}' makes {} from {}", text_, value, kept->second);
  return fmt::format("{:0{}}", value, std::max<size_t>(token.width, 1));
}

std::string Template::expand(const Captures& captures) const {
  std::string name;
  for (const Token& token : tokens_) {
    if (token.kind == Token::Kind::Literal) {
      name += token.text;
    } else if (token.kind == Token::Kind::Named) {
      name += expand_named(token, captures);
    } else {
      const bool star = token.kind == Token::Kind::Star;
      const auto& kept = star ? captures.stars : captures.groups;
      if (token.index >= kept.size())
        fail("template '{}' uses more {} than its pattern has", text_, star ? "`*`" : "groups");
      name += kept[token.index];
    }
    if (name.size() > kMaxNameBytes)
      fail("template '{:.200}' makes a name of over {} bytes", text_, kMaxNameBytes);
  }
  return name;
}

}  // namespace graftfs
