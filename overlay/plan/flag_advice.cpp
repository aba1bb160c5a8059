#include "overlay/plan/flag_advice.h"

#include <re2/re2.h>

#include <algorithm>

#include "overlay/steps/step.h"

namespace graftfs {
namespace {

struct QuotedAdvice {
  std::string key, value;  // The value may be empty.
};

// Each `key` and `key: value`.
std::vector<QuotedAdvice> quoted_advice(std::string_view message) {
  static const RE2 quoted("`([a-z_]+)(?:: ([^`]*))?`", RE2::Latin1);
  std::vector<QuotedAdvice> found;
  re2::StringPiece rest(message.data(), message.size());
  for (QuotedAdvice advice; RE2::FindAndConsume(&rest, quoted, &advice.key, &advice.value);)
    found.push_back(advice);
  return found;
}

std::string step_flag(std::string yaml) {
  RE2::GlobalReplace(&yaml, RE2("'", RE2::Latin1), R"('\\'')");
  return fmt::format("--step '{}'", yaml);
}

}  // namespace

std::string with_step_as_flag(std::string_view message, const StepCall& call) {
  const Step& step = find_step(call.name);
  if (call.name.place() != "--" + call.name.text()) return std::string(message);
  const Json given = call.arguments.json();
  const Json keys = given.is_object() ? given : Json{{step.keys.front().name, given}};
  for (const auto& [key, value] : quoted_advice(message)) {
    if (keys.contains(key) ||
        (key != "optional" && std::ranges::count(step.keys, key, &RecipeKey::name) == 0))
      continue;
    std::string yaml = fmt::format("{}: {{", step.name);
    for (const auto& [name, text] : keys.items())
      yaml += fmt::format("{}: {}, ", step.form == Step::Form::Renames ? Json(name).dump() : name,
                          text.dump(-1, ' ', false, Json::error_handler_t::replace));
    yaml += fmt::format("{}: {}}}", key, value.empty() ? "..." : value);
    return fmt::format("{} (in place of --{}, write {})", message, step.name, step_flag(yaml));
  }
  return std::string(message);
}

std::string with_advice_for_flags(std::string_view message) {
  for (const auto& [key, value] : quoted_advice(message)) {
    if (value.empty() || message.find("--step '") != message.npos) continue;
    if (!message.starts_with("--step") && std::ranges::count(all_steps(), key, &Step::name) > 0)
      return fmt::format("{} (as a flag, {})", message,
                         step_flag(fmt::format("{}: {}", key, value)));
    if (std::ranges::count(document_keys().view, key, &RecipeKey::name) > 0)
      return fmt::format("{} (no flag says that, so put it in a recipe, beside `from` and `steps`)",
                         message);
  }
  return std::string(message);
}

}  // namespace graftfs
