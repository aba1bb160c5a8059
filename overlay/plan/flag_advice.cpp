#include "overlay/plan/flag_advice.h"

#include <re2/re2.h>

#include "overlay/steps/step.h"

namespace graftfs {

void suit_to_flag(WayOut& way_out, const StepCall& call) {
  if (way_out.kind != WayOut::Kind::StepKey || call.name.place() != "--" + call.name.text()) return;
  const Step& step = find_step(call.name);
  const Json given = call.arguments.json();
  const Json keys = given.is_object() ? given : Json{{step.keys.front().name, given}};
  if (keys.contains(way_out.key) ||
      (way_out.key != "optional" &&
       std::ranges::count(step.keys, way_out.key, &RecipeKey::name) == 0))
    return;
  std::string yaml = "{";
  for (const auto& [name, text] : keys.items())
    yaml += fmt::format("{}: {}, ", step.form == Step::Form::Renames ? Json(name).dump() : name,
                        text.dump(-1, ' ', false, Json::error_handler_t::replace));
  way_out = {WayOut::Kind::InPlaceOfFlag, call.name.text(),
             fmt::format("{}{}: {}}}", yaml, way_out.key, way_out.value)};
}

std::string advice_for_flags(const WayOut& way_out) {
  std::string step = fmt::format("{}: {}", way_out.key, way_out.value);
  RE2::GlobalReplace(&step, RE2("'", RE2::Latin1), R"('\\'')");
  switch (way_out.kind) {
    case WayOut::Kind::InPlaceOfFlag:
      return fmt::format(" (in place of --{}, write --step '{}')", way_out.key, step);
    case WayOut::Kind::FurtherStep:
      return fmt::format(" (as a flag, --step '{}')", step);
    case WayOut::Kind::ViewKey:
      return " (no flag says that, so put it in a recipe, beside `from` and `steps`)";
    default:
      return "";
  }
}

}  // namespace graftfs
