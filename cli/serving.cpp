#include "cli/serving.h"

#include "cli/session.h"

namespace graftfs {

Prepared prepare_to_serve(const Arguments& arguments, const Path& folder) {
  const std::shared_ptr<Cache> cache = open_cache(arguments);
  const auto plan = [arguments, cache, folder](const Replan* replan) {
    return plan_target(arguments, arguments.targets.front(), cache, Reads::Data, folder, replan);
  };
  return {plan(nullptr),
          {folder, arguments.mount, cache, arguments.threads, arguments.symlinks, plan}};
}

}  // namespace graftfs
