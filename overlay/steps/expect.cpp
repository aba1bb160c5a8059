#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>

#include "base/text.h"
#include "overlay/recipe/selection.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

constexpr size_t kExpectShownNames = 3;
constexpr size_t kExpectShownBytes = 160;

std::string brief_json(const Json& value) {
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kExpectShownBytes ? text : text.substr(0, kExpectShownBytes) + "...";
}

// Returns text such as "5 tensors (a, b, c, ...)".
std::string brief_tensors(const std::vector<NamedTensor>& tensors) {
  std::string text = count_of(tensors.size(), "tensor");
  for (size_t i = 0; i < std::min(tensors.size(), kExpectShownNames); ++i)
    text += (i == 0 ? " (" : ", ") + tensors[i].name;
  if (tensors.size() > kExpectShownNames) text += ", ...";
  return tensors.empty() ? text : text + ")";
}

// One key of the step, and the checks that it can stand for.
class Expectation {
 public:
  Expectation(const Tensors& tensors, const Node& clause, StepContext& context)
      : tensors_(tensors),
        clause_(clause),
        value_(resolve_value(clause, context)),
        optional_(context.optional) {}

  void only() const {
    const std::vector<Pattern> allowed = patterns();
    std::vector<NamedTensor> others;
    for (const auto& [name, tensor] : tensors_)
      if (!matches_any(allowed, name)) others.push_back({name, tensor});
    if (!others.empty())
      clause_.refuse("expect: no pattern of `only` allows {}", brief_tensors(others));
  }

  void has() const {
    for (const Pattern& pattern : patterns())
      if (matching(pattern).empty()) refuse_idle(pattern, "has");
  }

  void lacks() const {
    for (const Pattern& pattern : patterns())
      if (const auto found = matching(pattern); !found.empty())
        clause_.refuse("expect: `lacks` forbids '{}', which matches {}", pattern.text(),
                       brief_tensors(found));
  }

  void count() const {
    for (const auto& [text, wanted] : by_pattern("count")) {
      if (!wanted.is_number())
        clause_.refuse("the count of '{}' must be a number, not {}", text, brief_json(wanted));
      if (const auto found = matching(compile(text)); wanted != found.size())
        clause_.refuse("expect: the count of '{}' should be {}, but it matches {}", text,
                       brief_json(wanted), brief_tensors(found));
    }
  }

  void shape() const {
    for (const auto& [text, wanted] : by_pattern("shape")) {
      if (!wanted.is_array())
        clause_.refuse("the shape of '{}' must be a list, not {}", text, brief_json(wanted));
      const Pattern pattern = compile(text);
      const std::vector<NamedTensor> found = matching(pattern);
      if (found.empty() && !optional_) refuse_idle(pattern, "shape");
      for (const NamedTensor& each : found) {
        const Shape sides = with_context(each.name, [&] { return each.tensor.shape(); });
        const auto fits = [](const Json& want, uint64_t side) {
          return want.is_null() || want == side;
        };
        if (!std::ranges::equal(wanted, sides, fits))
          clause_.refuse("expect: the shape of {} should be {}, but it is {}", each.name,
                         brief_json(wanted), brief_json(sides));
      }
    }
  }

  void equal() const {
    const auto is_pair = [](const Json& item) { return item.is_array() && item.size() == 2; };
    if (!value_.is_array() || !std::ranges::all_of(value_, is_pair))
      clause_.refuse("`equal` takes a list of pairs, as [[a, b], [c, d]]");
    for (size_t i = 0; i < value_.size(); ++i) {
      if (same_json(value_[i][0], value_[i][1])) continue;
      const Node pair = clause_.is_list() ? clause_.items()[i] : clause_;
      pair.refuse("expect: {} should equal {}", side_text(pair, 0, value_[i][0]),
                  side_text(pair, 1, value_[i][1]));
    }
  }

 private:
  // Shows a value with the reference that gave it.
  static std::string side_text(const Node& pair, size_t side, const Json& value) {
    const std::vector<Node> sides = pair.items();
    const Node* reference = pair.is_list() ? sides[side].find("$ref") : nullptr;
    return reference != nullptr ? fmt::format("{} (from {})", brief_json(value), reference->text())
                                : brief_json(value);
  }

  Pattern compile(const std::string& text) const {
    Pattern pattern = patterns_of(Node::of_text(text, clause_.place())).front();
    pattern.prefer_literal(tensors_);
    return pattern;
  }

  std::vector<Pattern> patterns() const {
    std::vector<Pattern> compiled;
    for (const Json& text : value_.is_array() ? value_ : Json::array({value_})) {
      if (!text.is_string()) clause_.refuse("{} is not a pattern; quote it", brief_json(text));
      compiled.push_back(compile(text.get<std::string>()));
    }
    return compiled;
  }

  const Json::object_t& by_pattern(std::string_view key) const {
    if (!value_.is_object()) clause_.refuse("`{}` takes a map, as {{PATTERN: VALUE}}", key);
    return value_.get_ref<const Json::object_t&>();
  }

  // A pattern that names no tensor may name the stored parts of quantized weights.
  std::vector<NamedTensor> matching(const Pattern& pattern) const {
    std::vector<NamedTensor> found;
    for (const auto& [name, tensor] : tensors_)
      if (pattern.matches(name)) found.push_back({name, tensor});
    if (!found.empty()) return found;
    for (const auto& [name, tensor] : tensors_) {
      if (tensor.is_absent() || tensor.quantized() == nullptr) continue;
      for (const QuantizedPart& part : tensor.quantized()->parts) {
        const std::string stored = std::string(module_of(name)) + part.suffix;
        if (pattern.matches(stored)) found.push_back({stored, part.tensor});
      }
    }
    return found;
  }

  [[noreturn]] void refuse_idle(const Pattern& pattern, std::string_view key) const {
    const auto nearest = closest_keys(pattern.text(), tensors_, kExpectShownNames);
    clause_.refuse("expect: `{}` needs '{}', which matches no tensor{}{}", key, pattern.text(),
                   nearest.empty() ? "" : "; the closest are ", fmt::join(nearest, ", "));
  }

  const Tensors& tensors_;
  const Node& clause_;
  Json value_;
  bool optional_;
};

Checkpoint apply_expect(Checkpoint model, const Node& arguments, StepContext& context) {
  if (arguments.entries().empty()) arguments.refuse("expect has nothing to check");
  const std::map<std::string_view, void (Expectation::*)() const> checks{
      {"only", &Expectation::only},   {"has", &Expectation::has},
      {"lacks", &Expectation::lacks}, {"count", &Expectation::count},
      {"shape", &Expectation::shape}, {"equal", &Expectation::equal}};
  for (const auto& [key, clause] : arguments.entries())
    std::invoke(checks.at(key.text()), Expectation(model.tensors, clause, context));
  return model;
}

}  // namespace

Step expect_step() {
  return {"expect",
          "Stops the plan unless the model is as described",
          R"({has: "mtp.*", count: {"*.q_proj.weight": 32}})",
          Step::Form::Keys,
          {{"only", Takes::Any, kOptional, "patterns, of which every tensor must match one"},
           {"has", Takes::Any, kOptional, "patterns that must each match a tensor"},
           {"lacks", Takes::Any, kOptional, "patterns that must match no tensor"},
           {"count", Takes::Map, kOptional, "how many tensors each pattern must match"},
           {"shape", Takes::Map, kOptional, "the shape that the matches of each pattern must have"},
           {"equal", Takes::Any, kOptional, "pairs of values that must be equal"}},
          apply_expect};
}

}  // namespace graftfs
