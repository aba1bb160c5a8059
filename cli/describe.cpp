// The commands that only describe, and read no tensor data.

#include "cli/commands.h"
#include "overlay/report/listing.h"
#include "overlay/report/plan_report.h"
#include "overlay/report/recipe_help.h"

namespace graftfs {

int run_ls(const Arguments& arguments) {
  const Plan plan = open_target(arguments, Reads::Headers).take_plan();
  const std::vector<Listing> listings = list_views(plan, arguments.pattern);
  if (arguments.json)
    write_listing_json(listings, print);
  else
    print(listing_text(listings, !arguments.all, Terminal::of_stdout()));
  return kExitSuccess;
}

int run_plan(const Arguments& arguments) {
  const Plan plan = open_target(arguments, Reads::Headers).take_plan();
  if (arguments.json)
    write_plan_json(plan, print);
  else
    print(plan_text(plan, Terminal::of_stdout()));
  return kExitSuccess;
}

int run_steps(const Arguments& arguments) {
  const Terminal terminal = Terminal::of_stdout();
  print(arguments.step ? step_help(find_step(Node::of_text(*arguments.step, "steps")), terminal)
                       : steps_help(terminal));
  return kExitSuccess;
}

int run_schema(const Arguments& /*arguments*/) {
  print(dump_json(recipe_schema()));
  return kExitSuccess;
}

}  // namespace graftfs
