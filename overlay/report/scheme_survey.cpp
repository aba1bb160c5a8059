#include "overlay/report/scheme_survey.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "overlay/report/table.h"

namespace graftfs {
namespace {

double bits_per_weight(const SchemeFigures& figures) {
  return 8 * static_cast<double>(figures.bytes) /
         static_cast<double>(std::max<uint64_t>(figures.weights, 1));
}

using Remarks = std::vector<std::pair<std::string, std::string>>;

// Schemes of which the same is said share one paragraph.
std::string remarks_text(std::string_view heading, const Remarks& remarks,
                         const Terminal& terminal) {
  std::vector<std::pair<std::string, std::vector<std::string>>> shared;
  for (auto [scheme, remark] : remarks) {
    if (remark.starts_with(scheme + ' ')) remark.erase(0, scheme.size() + 1);
    auto same = std::ranges::find(shared, remark, &decltype(shared)::value_type::first);
    if (same == shared.end()) same = shared.insert(same, {remark, {}});
    same->second.push_back(scheme);
  }
  std::string text = shared.empty() ? "" : '\n' + terminal.paint(Colour::Bold, heading) + '\n';
  for (const auto& [remark, schemes] : shared)
    text += terminal.wrap("  - ", fmt::format("{}: {}", fmt::join(schemes, ", "), remark));
  return text;
}

}  // namespace

void SchemeSurvey::keep_fitting(uint64_t bytes) {
  if (const auto least = std::ranges::min_element(schemes, {}, &SchemeFigures::bytes);
      least != schemes.end() && least->bytes > bytes)
    smallest = *least;
  std::erase_if(schemes, [&](const SchemeFigures& each) { return each.bytes > bytes; });
  std::ranges::stable_sort(
      schemes, {}, [](const SchemeFigures& each) { return std::pair(each.error, each.bytes); });
}

std::string survey_text(const SchemeSurvey& survey, const Terminal& terminal) {
  constexpr auto kNumber = Column::Kind::Number;
  Table table({{"scheme"}, {"size", kNumber}, {"bits", kNumber}, {"error", kNumber}, {""}});
  Remarks warnings;
  for (const SchemeFigures& each : survey.schemes) {
    table.add({each.scheme, human_size(each.bytes), fmt::format("{:.2f}", bits_per_weight(each)),
               fmt::format("{:.2f}%", 100 * each.error), each.has_imatrix ? "imatrix" : ""});
    for (const std::string& warning : each.warnings) warnings.emplace_back(each.scheme, warning);
  }
  const std::string figures =
      !table.empty() ? table.render(terminal)
      : survey.smallest
          ? terminal.wrap("",
                          fmt::format("No scheme fits. The smallest is {}, with {}.",
                                      survey.smallest->scheme, human_size(survey.smallest->bytes)))
          : "No scheme takes this model.\n";
  return figures + remarks_text("Warnings", warnings, terminal) +
         remarks_text("Refused", survey.refused, terminal);
}

void write_survey_json(const SchemeSurvey& survey, const TextSink& sink) {
  JsonWriter writer(sink);
  writer.open_list("schemes");
  for (const SchemeFigures& each : survey.schemes)
    writer.append({{"scheme", each.scheme},
                   {"bytes", each.bytes},
                   {"bits_per_weight", bits_per_weight(each)},
                   {"error", each.error},
                   {"imatrix", each.has_imatrix},
                   {"warnings", each.warnings}});
  writer.close();
  writer.open_list("refused");
  for (const auto& [scheme, message] : survey.refused)
    writer.append({{"scheme", scheme}, {"message", message}});
  writer.finish();
}

}  // namespace graftfs
