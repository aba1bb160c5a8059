#pragma once

// What `plan` shows. None of it reads tensor data.

#include <string>

#include "overlay/plan/plan.h"
#include "overlay/report/json_writer.h"
#include "overlay/report/terminal.h"

namespace graftfs {

std::string plan_text(const View& view, const Terminal& terminal = {});

// Shows every view, and their total if there are several.
std::string plan_text(const Plan& plan, const Terminal& terminal);
void write_plan_json(const Plan& plan, const TextSink& sink);

}  // namespace graftfs
