// The commands that fill, list and trim the cache.

#include <fmt/chrono.h>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/run_folder.h"
#include "fs/batch/warm.h"
#include "overlay/report/table.h"

namespace graftfs {
namespace {

time_t last_used(const CacheItem& item) { return item.last_used / 1'000'000'000; }

uint64_t disk_bytes(const std::vector<CacheItem>& items) {
  uint64_t bytes = 0;
  for (const CacheItem& item : items) bytes += item.disk_bytes;
  return bytes;
}

Json items_json(const std::vector<CacheItem>& items) {
  Json list = Json::array();
  for (const CacheItem& item : items) {
    list.push_back({{"key", to_hex(item.key)},
                    {"kind", item.record.kind},
                    {"label", item.record.label},
                    {"bytes", item.disk_bytes},
                    {"reserved", item.record.reserved},
                    {"finished", item.finished},
                    {"in_use", item.in_use},
                    {"last_used", last_used(item)}});
  }
  return list;
}

std::string count_of_entries(size_t count) {
  return count == 1 ? "1 entry" : fmt::format("{} entries", count);
}

}  // namespace

int run_cache_ls(const Arguments& arguments) {
  const Cache cache(cache_folder(arguments.cache), arguments.cache_size);
  const auto [items, limit] = cache.list();
  if (arguments.json) {
    print(dump_json({{"folder", cache.root().native()},
                     {"limit", limit ? Json(*limit) : Json()},
                     {"bytes", disk_bytes(items)},
                     {"entries", items_json(items)}}));
    return kExitSuccess;
  }
  Table table({{"file", Column::Kind::Elastic},
               {"kind"},
               {"on disk", Column::Kind::Number},
               {"last used"}});
  for (const CacheItem& item : items) {
    const bool is_partial = item.record.kind == "computed" && !item.finished;
    table.add({item.record.label, is_partial ? "partial" : item.record.kind,
               human_size(item.disk_bytes),
               item.in_use ? "in use" : fmt::format("{:%F %R}", fmt::localtime(last_used(item)))});
  }
  if (!table.empty()) print(table.render(Terminal::of_stdout()) + "\n");
  print(fmt::format("{}: {}, {}{}\n", printable(cache.root().native()),
                    count_of_entries(items.size()), human_size(disk_bytes(items)),
                    limit ? " of at most " + human_size(*limit) : ""));
  return kExitSuccess;
}

int run_cache_prune(const Arguments& arguments) {
  const Cache cache(cache_folder(arguments.cache), arguments.cache_size);
  RunFolder::remove_abandoned(cache.run_folders());
  const std::vector<CacheItem> removed = cache.prune();
  print(arguments.json
            ? dump_json({{"bytes", disk_bytes(removed)}, {"removed", items_json(removed)}})
            : fmt::format("Removed {}, {}.\n", count_of_entries(removed.size()),
                          human_size(disk_bytes(removed))));
  return kExitSuccess;
}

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
