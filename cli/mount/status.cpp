#include <fmt/chrono.h>

#include "base/mount_table.h"
#include "base/text.h"
#include "cli/commands.h"
#include "fs/fuse/control.h"
#include "overlay/report/table.h"

namespace graftfs {
namespace {

std::string cache_fill(const Json& cache) {
  const uint64_t needed = cache["needed_bytes"], stored = cache["stored_bytes"];
  return needed == 0 ? "-" : fmt::format("{}% of {}", stored * 100 / needed, human_size(needed));
}

std::string sharing_text(const Json& status, const Terminal& terminal) {
  uint64_t mapped = 0, read = 0;
  std::string refusals;
  for (const Json& view : status["views"]) {
    const Json& shared = view.at("shared_pages");
    mapped += shared["mapped_bytes"].get<uint64_t>();
    read += shared["read_bytes"].get<uint64_t>();
    if (!shared["last_refusal"].is_null())
      refusals =
          terminal.wrap("not shared   ", shared["last_refusal"].get<std::string>(), Colour::Yellow);
  }
  const Json &library = status.at("shared_pages")["library"], &budget = status.at("budget");
  std::string state = fmt::format("{} mapped, {} read", human_size(mapped), human_size(read));
  if (mapped + read == 0)
    state = library.is_null() ? "none yet"
                              : "none yet; a reader needs LD_PRELOAD=" + library.get<std::string>();
  if (!status["shared_pages"]["enabled"]) state = "off: it was turned off with -o nopassthrough";
  return terminal.wrap("shared pages ", state) + refusals +
         terminal.wrap(
             "budget       ",
             fmt::format("{}, with {} and {}", count_of(budget["threads"], "compute thread"),
                         count_of(budget["cores"], "core"), human_size(budget["memory"])));
}

std::string server_text(const Json& status, const Terminal& terminal) {
  const Json &why = status.at("recovery")["reason"], &refusal = status["restart"]["error"];
  return terminal.wrap("server       ",
                       fmt::format("process {}, after {}", status["server_pid"].dump(),
                                   count_of(status["restarts"], "restart"))) +
         (why.is_null()
              ? terminal.wrap("recovery     ", "on")
              : terminal.wrap("recovery     ", "off: " + why.get<std::string>(), Colour::Yellow)) +
         (refusal.is_null() ? ""
                            : terminal.wrap("restart      ",
                                            "refused: " + refusal.get<std::string>(), Colour::Red));
}

std::string status_text(const Json& status, const Terminal& terminal) {
  const auto text_or = [](const Json& value, const char* otherwise) {
    return value.is_null() ? std::string(otherwise) : value.get<std::string>();
  };
  const Json &passthrough = status["passthrough"], &reload = status["reload"];
  std::string text =
      terminal.wrap("mount        ", fmt::format("{} (process {})", text_or(status["mount"], ""),
                                                 status["pid"].dump())) +
      server_text(status, terminal) +
      terminal.wrap("cache        ", text_or(status["cache"], "off")) +
      terminal.wrap("passthrough  ",
                    passthrough["enabled"] ? "on" : "off: " + text_or(passthrough["reason"], "")) +
      sharing_text(status, terminal);
  if (!reload["error"].is_null())
    text += terminal.wrap("reload       ", "refused: " + text_or(reload["error"], ""), Colour::Red);
  for (const Json& view : reload.at("left_out"))
    text += terminal.wrap(
        "left out     ",
        fmt::format("view '{}': {}", text_or(view["view"], ""), text_or(view["error"], "")),
        Colour::Yellow);
  if (const uint64_t changed = status.at("changed_under_readers"); changed > 0)
    text += terminal.wrap(
        "changed      ",
        count_of(changed, "file") + " while a reader had the file itself; load the model again",
        Colour::Red);

  constexpr auto kNumber = Column::Kind::Number;
  Table table({{"view"},
               {"size", kNumber},
               {"cached", kNumber},
               {"served", kNumber},
               {"computed", kNumber},
               {"open", kNumber},
               {"errors", kNumber}});
  std::string remarks;
  for (const Json& view : status["views"]) {
    const std::string name = view["name"];
    table.add({name, human_size(view["bytes"]), cache_fill(view["cache"]),
               human_size(view["bytes_served"]), human_size(view["bytes_computed"]),
               view["open_files"].dump(), view["errors"].dump()});
    if (view["reload_pending"])
      remarks += terminal.wrap(
          "pending: ", fmt::format("view '{}' changes once nothing uses it", name), Colour::Yellow);
    for (const Json& error : view["last_errors"]) {
      remarks +=
          terminal.wrap("error: ",
                        fmt::format("{:%F %T} {}", fmt::localtime(error["time"].get<time_t>()),
                                    error["message"].get<std::string>()),
                        Colour::Red);
    }
  }
  return text + "\n" + table.render(terminal) + (remarks.empty() ? "" : "\n" + remarks);
}

// A mount that does not answer is listed with the cause.
Json list_mounts() {
  Json mounts = Json::array();
  for (const Path& folder : own_mounts()) {
    Json entry{{"mount", printable(folder.native())}, {"status", nullptr}, {"error", nullptr}};
    try {
      entry["status"] = read_status(folder);
    } catch (const Error& error) {
      entry["error"] = printable(error.what());
    }
    mounts.push_back(std::move(entry));
  }
  return mounts;
}

std::string mounts_text(const Json& mounts, const Terminal& terminal) {
  if (mounts.empty()) return "You have no mounts.\n";
  constexpr auto kNumber = Column::Kind::Number;
  Table table({{"mount"},
               {"process", kNumber},
               {"views", kNumber},
               {"size", kNumber},
               {"open", kNumber},
               {"errors", kNumber}});
  std::string remarks;
  for (const Json& entry : mounts) {
    const Json& status = entry["status"];
    if (status.is_null()) {
      table.add({entry["mount"], "-", "-", "-", "-", "-"}, Colour::Red);
      remarks += terminal.wrap("error: ", entry["error"].get<std::string>(), Colour::Red);
      continue;
    }
    const auto sum = [&](const char* key) {
      uint64_t total = 0;
      for (const Json& view : status["views"]) total += view[key].get<uint64_t>();
      return total;
    };
    table.add({entry["mount"], status["pid"].dump(), std::to_string(status["views"].size()),
               human_size(sum("bytes")), std::to_string(sum("open_files")),
               std::to_string(sum("errors"))});
  }
  return table.render(terminal) + (remarks.empty() ? "" : "\n" + remarks);
}

}  // namespace

int run_status(const Arguments& arguments) {
  if (arguments.folder.empty()) {
    const Json mounts = list_mounts();
    print(arguments.json ? dump_json({{"mounts", mounts}})
                         : mounts_text(mounts, Terminal::of_stdout()));
    return kExitSuccess;
  }
  const Json status = read_status(resolve_mount_point(arguments.folder));
  print(arguments.json ? dump_json(status) : status_text(status, Terminal::of_stdout()));
  return kExitSuccess;
}

}  // namespace graftfs
