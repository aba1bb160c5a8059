#include "fs/batch/warm.h"

#include "base/text.h"
#include "cli/commands.h"

namespace graftfs {

int run_warm(const Arguments& arguments) {
  OpenTarget target = open_target(arguments, Reads::Data);
  const std::vector<WarmedFile> warmed =
      warm_cache(target.engine(Purpose::Warm), target.plan(),
                 {arguments.part, arguments.parts, arguments.copies});
  Json files = Json::array();
  uint64_t bytes = 0, cached_before = 0;
  for (const WarmedFile& file : warmed) {
    files.push_back({{"path", file.path}, {"size", file.size}, {"was_cached", file.was_cached}});
    bytes += file.size;
    cached_before += file.was_cached ? 1 : 0;
  }
  if (arguments.json) {
    print(dump_json({{"part", arguments.part},
                     {"parts", arguments.parts},
                     {"files", files},
                     {"bytes", bytes}}));
  } else if (warmed.empty()) {
    print("Nothing to compute.\n");
  } else {
    print(fmt::format("The cache holds {} of {}; {} there before.\n",
                      count_of(warmed.size(), "file"), human_size(bytes),
                      cached_before == 1 ? "1 was" : fmt::format("{} were", cached_before)));
  }
  return kExitSuccess;
}

}  // namespace graftfs
