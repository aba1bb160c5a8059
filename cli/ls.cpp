#include "cli/commands.h"
#include "cli/target.h"
#include "overlay/report/listing.h"

namespace graftfs {

int run_ls(const Arguments& arguments) {
  const Plan plan =
      plan_target(arguments, arguments.targets.front(), open_cache(arguments), Reads::Headers);
  const std::vector<Listing> listings = list_views(plan, arguments.pattern);
  if (arguments.json)
    write_listing_json(listings, print);
  else
    print(listing_text(listings, !arguments.all, Terminal::of_stdout()));
  return kExitSuccess;
}

}  // namespace graftfs
