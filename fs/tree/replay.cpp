#include "fs/tree/replay.h"

#include <algorithm>

namespace graftfs {
namespace {

// Stands for bytes that cannot be had again. It is stale, so its view heals.
class LostSource final : public SourceFile {
 public:
  LostSource(Facts facts, std::string why) : SourceFile(std::move(facts)), why_(std::move(why)) {}

  void read(uint64_t /*offset*/, Bytes /*out*/) const override { check_unchanged(); }
  void check_unchanged() const override { throw Error(why_); }
  bool is_stale() const override { return true; }

 private:
  std::string why_;
};

ViewFilePtr lost_file(const ViewFile& outline, const std::string& why) {
  const auto source = std::make_shared<LostSource>(
      SourceFile::Facts{outline.path, outline.path, outline.size, outline.mode, outline.digest},
      why);
  ViewFile file = *plain_file(outline.path, whole_file_data(source));
  file.digest = outline.digest;
  return std::make_shared<ViewFile>(std::move(file));
}

}  // namespace

Json outline_of(const ServedView& view) {
  Json files = Json::array();
  for (const auto& served : view.files()) {
    const ViewFile& file = served->reader->file();
    files.push_back(Json::array({file.path, file.size, file.mode, to_hex(file.digest),
                                 served->link.value_or("").native()}));
  }
  return Json::array({view.view().name, view.view().folder, view.created(), files});
}

// All together if they can be, since one view's pins may give another's sources their identity.
Replay::Replay(const MakePlan& make_plan, std::shared_ptr<Journal> journal,
               const std::set<std::string>& views)
    : make_plan_(make_plan), journal_(std::move(journal)) {
  if (views.size() > 1) plan(views);
}

std::string Replay::plan(const std::set<std::string>& views) try {
  for (View& view : make_plan_({journal_, views, true}).views)
    planned_.try_emplace(std::string(view.name), std::move(view));
  return "";
} catch (const OutOfDescriptors&) {
  throw;
} catch (const std::runtime_error& error) {
  return error.what();
}

Replay::Remade Replay::remake(const Json& outline, uint64_t generation, Engine& engine,
                              Ledger& ledger) {
  std::string name, folder;
  time_t created = 0;
  Json files;
  from_list(outline, name, folder, created, files);
  const std::string error = planned_.contains(name) ? "" : plan({name});
  View view = std::move(planned_[name]);
  view.name = name;
  view.folder = folder;
  const std::vector<ViewFilePtr> planned = std::exchange(view.files, {});

  Remade remade;
  std::map<std::string, std::optional<Path>> links;
  for (const Json& file : files) {
    ViewFile wanted;
    std::string digest, link;
    from_list(file, wanted.path, wanted.size, wanted.mode, digest, link);
    if (!link.empty()) links[wanted.path] = link;
    wanted.digest = parse_digest(digest).value_or(Digest());
    const auto found = std::ranges::lower_bound(planned, wanted.path, {}, &ViewFile::path);
    if (found != planned.end() && (*found)->is_same_as(wanted)) {
      view.files.push_back(*found);
      continue;
    }
    remade.loss =
        fmt::format("{}: a new server cannot give the same bytes: {}", view.path_of(wanted),
                    error.empty() ? "it would make them in another way" : error);
    view.files.push_back(lost_file(wanted, remade.loss));
  }
  remade.view =
      engine.make_disposed<ServedView>(std::move(view), generation, created, engine, ledger,
                                       [&](const ViewFile& file) { return links[file.path]; });
  if (!remade.loss.empty()) remade.view->hide_tensors();
  return remade;
}

}  // namespace graftfs
