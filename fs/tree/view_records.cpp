#include "fs/tree/view_records.h"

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

// All that the kernel may know of a view: its files' names, sizes, modes, digests and time.
Json outline_of(const ServedView& view) {
  Json files = Json::array();
  for (const auto& served : view.files()) {
    const ViewFile& file = served->reader->file();
    files.push_back(Json::array({file.path, file.size, file.mode, to_hex(file.digest),
                                 served->link.value_or("").native()}));
  }
  return Json::array({view.view().name, view.view().folder, view.created(), files});
}

// Makes a predecessor's plan again from its journal, and believes only the files that come out as
// their outline has them.
class Replay {
 public:
  // `views` names every view that the plan had. The views are planned together if they can be,
  // since one view's pins may give another's sources their identity.
  Replay(const MakePlan& make_plan, std::shared_ptr<Journal> journal,
         const std::set<std::string>& views)
      : make_plan_(make_plan), journal_(std::move(journal)) {
    if (views.size() > 1) plan(views);
  }

  struct Remade {
    ServedViewPtr view;
    std::string loss;  // Why some of its files fail, if they do.
  };

  Remade remake(const Json& outline, uint64_t generation, Engine& engine, Ledger& ledger) {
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

 private:
  // Returns the error, if there is one.
  std::string plan(const std::set<std::string>& views) try {
    for (View& view : make_plan_({journal_, views, true}).views)
      planned_.try_emplace(std::string(view.name), std::move(view));
    return "";
  } catch (const OutOfDescriptors&) {
    throw;
  } catch (const std::runtime_error& error) {
    return describe(error);
  }

  const MakePlan& make_plan_;
  const std::shared_ptr<Journal> journal_;
  std::map<std::string, View> planned_;
};

std::string plan_key(uint64_t plan) { return fmt::format("plan/{}", plan); }
std::string view_key(uint64_t generation) { return fmt::format("view/{}", generation); }

std::set<uint64_t> generations_of(const ServedViews& views) {
  std::set<uint64_t> generations;
  for (const auto& [place, view] : views) generations.insert(view->generation());
  return generations;
}

}  // namespace

void ViewRecords::add(const PlanBasis& basis, const std::vector<ServedViewPtr>& views) {
  const uint64_t plan = leading_bits(random_digest());
  std::set<std::string> names;
  for (const ServedViewPtr& view : views) names.insert(view->view().name);
  ledger_.put(plan_key(plan), Json::array({names, basis.journal->answers()}));
  plans_[plan] = {basis.journal->close(), basis.planning_time};
  for (const ServedViewPtr& view : views) {
    ledger_.put(view_key(view->generation()), Json::array({plan, outline_of(*view)}));
    views_[view->generation()] = {view, plan};
  }
}

void ViewRecords::set_basis(const PlanBasis& basis) {
  basis_ =
      Json::array({basis.journal->answers(Journal::Holds::UntilReload), basis.watched.saved()});
}

void ViewRecords::commit(const Lineup& lineup) {
  ledger_.put("lineup",
              Json::array({lineup.last_generation, lineup.created, generations_of(lineup.shown),
                           generations_of(lineup.wanted), basis_}));
}

void ViewRecords::erase_view(uint64_t generation) {
  ledger_.erase_below(Loaders::prefix_of(generation));
  ledger_.erase(view_key(generation));
}

void ViewRecords::forget_ended() {
  std::set<uint64_t> needed;
  std::erase_if(views_, [&](const auto& entry) {
    const bool has_ended = entry.second.view.expired();
    has_ended ? erase_view(entry.first) : void(needed.insert(entry.second.plan));
    return has_ended;
  });
  std::erase_if(plans_, [&](const auto& entry) {
    if (!needed.contains(entry.first)) ledger_.erase(plan_key(entry.first));
    return !needed.contains(entry.first);
  });
}

std::chrono::nanoseconds ViewRecords::planning_time() const {
  std::chrono::nanoseconds total{};
  for (const auto& [id, plan] : plans_) total += plan.planning_time;
  return total;
}

ViewRecords::Restored ViewRecords::restore(const MakePlan& make_plan, std::set<uint64_t> open,
                                           Engine& engine) {
  Restored restored;
  std::set<uint64_t> shown, wanted;
  from_list(ledger_.get("lineup"), restored.lineup.last_generation, restored.lineup.created, shown,
            wanted, basis_);
  restored.basis = {.journal = std::make_shared<Journal>(keeper_, basis_.at(0)),
                    .watched = Watched::load(basis_.at(1))};
  open.insert(shown.begin(), shown.end());
  open.insert(wanted.begin(), wanted.end());
  std::map<uint64_t, std::map<uint64_t, Json>> outlines;  // By plan and generation.
  for (const uint64_t generation : open) {
    const Json record = ledger_.get(view_key(generation));
    outlines[record.at(0)][generation] = record.at(1);
  }
  for (const auto& [plan, of_plan] : outlines) {
    const Moment start = Moment::clock::now();
    const Json record = ledger_.get(plan_key(plan));
    const auto journal = std::make_shared<Journal>(keeper_, record.at(1));
    Replay replay(make_plan, journal, record.at(0));
    for (const auto& [generation, outline] : of_plan) {
      const auto [view, loss] = replay.remake(outline, generation, engine, ledger_);
      views_[generation] = {view, plan};
      restored.by_generation[generation] = view;
      if (shown.contains(generation)) restored.lineup.shown[view->place()] = view;
      if (wanted.contains(generation)) restored.lineup.wanted[view->place()] = view;
      if (!loss.empty() && (shown.contains(generation) || wanted.contains(generation)))
        restored.loss = loss;
    }
    plans_[plan] = {journal->close(), Moment::clock::now() - start};
  }
  return restored;
}

bool ViewRecords::have_same_views(const Ledger& one, const Ledger& other) {
  return one.get("lineup") == other.get("lineup") && one.numbers("plan/") == other.numbers("plan/");
}

void ViewRecords::erase_leftovers() {
  for (const uint64_t generation : ledger_.numbers("view/"))
    if (!views_.contains(generation)) erase_view(generation);
  for (const uint64_t plan : ledger_.numbers("plan/"))
    if (!plans_.contains(plan)) ledger_.erase(plan_key(plan));
}

}  // namespace graftfs
