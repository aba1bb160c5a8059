
#include <map>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/process.h"
#include "fs/fuse/adviser.h"

int main(int argc, char** argv) {
  using namespace graftfs;
  try {
    if (argc == 1 && argv[0] == kAdviserName) return give_advice();
    prepare_process();
    start_log({});
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (const std::optional<int> status = serve_as_successor(words)) return *status;
    const std::optional<Arguments> arguments = parse_arguments(words);
    if (!arguments) return kExitSuccess;
    start_log(*arguments);
    const std::map<std::string_view, Command*> commands{{"mount", run_mount},
                                                        {"unmount", run_unmount},
                                                        {"run", run_run},
                                                        {"export", run_export},
                                                        {"plan", run_plan},
                                                        {"ls", run_ls},
                                                        {"diff", run_diff},
                                                        {"verify", run_verify},
                                                        {"warm", run_warm},
                                                        {"status", run_status},
                                                        {"reload", run_reload},
                                                        {"restart", run_restart},
                                                        {"steps", run_steps},
                                                        {"schema", run_schema},
                                                        {"schemes", run_schemes},
                                                        {"cache ls", run_cache_ls},
                                                        {"cache prune", run_cache_prune}};
    return commands.at(arguments->command)(*arguments);
  } catch (const std::exception& error) {
    logger().error("{}", describe(error));
  }
  return kExitFailure;
}
