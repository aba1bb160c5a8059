#include "fs/tree/status.h"

#include <unistd.h>

#include "base/text.h"

namespace graftfs {
namespace {

constexpr const char* kWhyNoRecovery =
    "this kernel cannot resend requests, as Linux 6.9 can, so a crash of the server ends the mount";

Json printable_or_null(const std::string& text) {
  return text.empty() ? Json() : Json(printable(text));
}

// Views are compared by folder, since one may be replaced while its report waits for the cache's
// disk.
bool is_asked_for(const std::string& folder, const ServedView* only) {
  return only == nullptr || only->view().folder == folder;
}

Json view_status(const ServedView& view, bool pending) {
  uint64_t bytes = 0, needed = 0, stored = 0, computed_files = 0, finished_files = 0;
  for (const auto& file : view.files()) {
    const FileReader& reader = *file->reader;
    bytes += reader.file().size;
    if (!reader.file().computed()) continue;
    needed += reader.file().cached_size();
    stored += reader.cached().counted_bytes();
    ++computed_files;
    finished_files += reader.cached().finished() ? 1 : 0;
  }
  const ReadStats& stats = view.stats();
  Json errors = Json::array();
  for (const ReadStats::Failure& failure : stats.last_errors())
    errors.push_back({{"time", failure.time}, {"message", printable(failure.message)}});
  return {{"name", view.view().name},
          {"folder", view.view().folder},
          {"generation", view.generation()},
          {"reload_pending", pending},
          {"files", view.files().size()},
          {"bytes", bytes},
          {"cache",
           {{"needed_bytes", needed},
            {"stored_bytes", stored},
            {"files", computed_files},
            {"finished_files", finished_files}}},
          {"open_files", view.loaders().use().open_files},
          {"opens", stats.opens.load()},
          {"passthrough_opens", stats.passthrough_opens.load()},
          {"shared_pages",
           {{"mapped_bytes", stats.shared_mapped_bytes.load()},
            {"read_bytes", stats.shared_read_bytes.load()},
            {"refusals", stats.refusals.load()},
            {"last_refusal", printable_or_null(stats.last_refusal())}}},
          {"bytes_served", stats.bytes_served.load()},
          {"bytes_computed", stats.bytes_computed.load()},
          {"chunks_computed", stats.chunks_computed.load()},
          {"errors", stats.errors.load()},
          {"last_errors", errors}};
}

struct Metric {
  std::string_view name, path, help;

  std::string heading() const {
    return fmt::format("# HELP graftfs_{0} {1}\n# TYPE graftfs_{0} {2}\n", name, help,
                       name.ends_with("_total") ? "counter" : "gauge");
  }

  std::string sample(const Json& status, std::string_view labels) const {
    const Json& value = *find_path(status, path);
    return fmt::format("graftfs_{}{} {}\n", name, labels,
                       value.is_boolean() ? uint64_t{value.get<bool>()} : value.get<uint64_t>());
  }
};

constexpr Metric kMountMetrics[] = {
    {"passthrough", "passthrough.enabled", "Whether the kernel may read whole files directly."},
    {"computed_reductions_total", "reductions_computed",
     "Values that took a pass over whole tensors."},
    {"restarts_total", "restarts", "Times another server took over, after a crash or on request."},
    {"changed_under_readers_total", "changed_under_readers",
     "Files that changed while a reader had them directly."},
    {"reloads_total", "reload.finished", "Times the recipe was read again."},
    {"reload_failures_total", "reload.failures", "Reloads that left the old views serving."}};

constexpr Metric kViewMetrics[] = {
    {"view_bytes", "bytes", "Size of the view's files."},
    {"view_generation", "generation", "Rises when a reload replaces the view."},
    {"view_reload_pending", "reload_pending", "Whether a reload waits for the view to be idle."},
    {"cache_needed_bytes", "cache.needed_bytes", "Size of the view's computed files."},
    {"cache_stored_bytes", "cache.stored_bytes", "How much of them the cache holds."},
    {"open_files", "open_files", "Files that are open now."},
    {"opens_total", "opens", "Files opened."},
    {"passthrough_opens_total", "passthrough_opens", "Files opened by kernel passthrough."},
    {"shared_mapped_bytes_total", "shared_pages.mapped_bytes",
     "Bytes that the preload library mapped."},
    {"shared_read_bytes_total", "shared_pages.read_bytes", "Bytes that the preload library read."},
    {"shared_refusals_total", "shared_pages.refusals",
     "Times the preload library could not use a file."},
    {"served_bytes_total", "bytes_served", "Bytes that the daemon sent, so not by passthrough."},
    {"computed_bytes_total", "bytes_computed", "Bytes computed."},
    {"computed_chunks_total", "chunks_computed", "Chunks computed."},
    {"errors_total", "errors", "Opens and reads that failed."}};

std::string view_label(const Json& view) {
  std::string label = "{view=\"";
  for (const char letter : printable(view["name"].get<std::string>())) {
    if (letter == '\\' || letter == '"') label += '\\';
    label += letter;
  }
  return label + "\"}";
}

}  // namespace

void count_cached_bytes(const Tree& tree, const ServedView* only) {
  for (const auto& [place, view] : tree.views()) {
    if (!is_asked_for(place.folder, only)) continue;
    for (const auto& file : view->files())
      if (file->reader->file().computed()) file->reader->cached().stored_bytes();
  }
}

Json mount_status(const MountFacts& facts, const Engine& engine, const Generations& generations,
                  const ServedView* only) {
  const std::set<ViewPlace> pending = generations.pending();
  std::set<std::string> pending_folders;
  for (const ViewPlace& place : pending) pending_folders.insert(place.folder);
  const auto tree = generations.tree();
  Json views = Json::array();
  for (const auto& [place, view] : tree->views()) {
    if (is_asked_for(place.folder, only))
      views.push_back(view_status(*view, pending.contains(place)));
  }
  const ReloadState& reloads = facts.reloads;
  Json left_out = Json::array();
  for (const LeftOutViews* list : {&reloads.left_out, &reloads.half_saved})
    for (const auto& [view, error] : *list)
      left_out.push_back({{"view", view}, {"error", printable(error)}});
  const KeeperFacts& keeper = facts.keeper;
  return {
      {"version", GRAFTFS_VERSION},
      {"pid", keeper.pid},
      {"server_pid", ::getpid()},
      {"restarts", keeper.restarts},
      {"changed_under_readers", keeper.changed_under_readers},
      {"recovery",
       {{"enabled", keeper.can_resend},
        {"reason", printable_or_null(keeper.can_resend ? "" : kWhyNoRecovery)},
        {"seconds", facts.recovery.count()}}},
      {"mount", printable(facts.folder.native())},
      {"cache", printable_or_null(engine.cache->is_off() ? "" : engine.cache->root())},
      {"passthrough",
       {{"enabled", facts.why_no_passthrough.empty()},
        {"reason", printable_or_null(facts.why_no_passthrough)}}},
      {"shared_pages",
       {{"enabled", facts.shares_pages}, {"library", printable_or_null(facts.preload_library)}}},
      {"budget",
       {{"cores", engine.budget.machine.cores},
        {"memory", engine.budget.machine.memory},
        {"threads", engine.budget.threads}}},
      {"readahead", engine.readahead.load()},
      {"reductions_computed", engine.reductions_computed.load()},
      {"reload",
       {{"requested", reloads.requested},
        {"finished", reloads.finished},
        {"failures", reloads.failures},
        {"error", printable_or_null(reloads.error)},
        {"left_out", left_out},
        {"pending", pending_folders}}},
      {"restart",
       {{"requested", keeper.restarts_requested},
        {"finished", keeper.restarts_finished},
        {"error", printable_or_null(keeper.restart_error)}}},
      {"views", views}};
}

std::string metrics_text(const Json& status) {
  std::string text;
  for (const Metric& metric : kMountMetrics) text += metric.heading() + metric.sample(status, "");
  for (const Metric& metric : kViewMetrics) {
    text += metric.heading();
    for (const Json& view : status["views"]) text += metric.sample(view, view_label(view));
  }
  return text;
}

}  // namespace graftfs
