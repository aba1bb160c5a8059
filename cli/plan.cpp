#include "cli/commands.h"
#include "cli/target.h"
#include "overlay/report/plan_report.h"

namespace graftfs {

int run_plan(const Arguments& arguments) {
  const Plan plan =
      plan_target(arguments, arguments.targets.front(), open_cache(arguments), Reads::Headers);
  if (arguments.json)
    write_plan_json(plan, print);
  else
    print(plan_text(plan, Terminal::of_stdout()));
  return kExitSuccess;
}

}  // namespace graftfs
