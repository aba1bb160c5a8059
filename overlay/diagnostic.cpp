#include "overlay/diagnostic.h"

#include <algorithm>
#include <set>

namespace graftfs {

std::string loaders_text(const std::vector<Loader>& loaders) {
  std::string text;
  for (size_t i = 0; i < loaders.size(); ++i) {
    if (i > 0) text += i + 1 < loaders.size() ? ", " : " and ";
    text += names_of(loaders[i]).in_message;
  }
  return text;
}

std::vector<std::string_view> allowable_codes() {
  std::vector<std::string_view> names;
  for (const Code& each : code::kAll)
    if (each.is_allowable) names.push_back(each.name);
  return names;
}

Diagnostic& Diagnostic::at(std::string where) {
  place = std::move(where);
  return *this;
}

Diagnostic& Diagnostic::concerning(std::vector<Loader> some) {
  loaders = std::move(some);
  return *this;
}

Diagnostic& Diagnostic::mended_by(WayOut way) {
  way_out = std::move(way);
  return *this;
}

Diagnostic& Diagnostic::until(std::vector<std::string_view> steps,
                              std::vector<std::string> replaced) {
  settled_by = std::move(steps);
  subjects = std::move(replaced);
  return *this;
}

std::string Diagnostic::message() const {
  return (place.empty() ? "" : place + ": ") +
         (loaders.empty() ? "" : loaders_text(loaders) + " ") + text;
}

void Diagnostics::leave_alone(std::string tensor, const std::string& reason) {
  const auto [place, is_new] = by_reason_.try_emplace(reason, all.size());
  if (is_new) add({code::kLeftAlone, reason});
  all.at(place->second).tensors.push_back(std::move(tensor));
}

std::optional<Error> Policy::apply(Diagnostics& diagnostics) const {
  std::set<std::string> said;
  for (Diagnostic& each : std::exchange(diagnostics, {}).all) {
    if (loader && !each.loaders.empty()) {
      if (std::ranges::count(each.loaders, *loader) == 0) continue;
      each.loaders = {*loader};
    }
    each.is_allowed = each.is_allowed || std::ranges::count(allowed, each.code.name) > 0;
    if (each.is_allowed) each.code.severity = std::min(each.code.severity, Severity::Advice);
    if (said.insert(each.message()).second) diagnostics.add(std::move(each));
  }
  const auto refuses = [&](const Diagnostic& each) {
    return !each.is_allowed &&
           (each.code.severity == Severity::Error || (loader && !each.loaders.empty()));
  };
  const auto fails_for = [&](const Diagnostic& each) {
    return !each.is_allowed && loader && each.code.fails_for;
  };
  // Missing weights are often only the effect of another refusal.
  auto found = std::ranges::find_if(diagnostics.all, refuses);
  if (found == diagnostics.all.end()) found = std::ranges::find_if(diagnostics.all, fails_for);
  if (found != diagnostics.all.end()) {
    std::string message = found->message();
    if (found->code.is_allowable)
      message += fmt::format(" (`--allow {}` makes this a warning)", found->code.name);
    return Error(message, found->way_out);
  }
  for (const Diagnostic& each : diagnostics.all)
    if (strict && each.code.severity == Severity::Warning)
      return Error(each.message() + " (a warning, which --strict makes an error)", each.way_out);
  return std::nullopt;
}

}  // namespace graftfs
