#pragma once

#include <optional>

#include "overlay/report/json_writer.h"
#include "overlay/report/terminal.h"

namespace graftfs {

struct SchemeFigures {
  std::string scheme;
  uint64_t bytes = 0, weights = 0;  // The size of its weight files, and how many values they hold.
  double error = 0;
  bool has_imatrix = false;
  std::vector<std::string> warnings = {};
};

// What `schemes` reports.
struct SchemeSurvey {
  std::vector<SchemeFigures> schemes;
  std::vector<std::pair<std::string, std::string>> refused;  // Each scheme with its error.
  std::optional<SchemeFigures> smallest = {};                // Set if none fits.

  // Keeps those of at most this size, with the least error first.
  void keep_fitting(uint64_t bytes);
};

std::string survey_text(const SchemeSurvey& survey, const Terminal& terminal);
void write_survey_json(const SchemeSurvey& survey, const TextSink& sink);

}  // namespace graftfs
