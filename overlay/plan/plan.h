#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "overlay/container/view_file.h"
#include "overlay/plan/blame.h"
#include "overlay/plan/recipe.h"
#include "overlay/plan/sources.h"

namespace graftfs {

// What `plan` says of one step.
struct StepReport {
  std::string step, place;
  // These count the names that appeared, that went, and whose tensor changed.
  size_t added = 0, removed = 0, changed = 0;
  std::vector<Diagnostic> notes;  // Its warnings go to the view.
};

struct View {
  std::string name;       // As in the recipe.
  std::string folder;     // Relative to the mount; empty for its root. Views may share it.
  std::string source;     // The label of `from`; empty without one.
  Checkpoint checkpoint;  // Its tensors move into `files` once those are laid out.
  // The checkpoint's tensors in name order, if PlanOptions::keeps_tensors is set.
  std::vector<SharedTensor> tensors;
  std::vector<StepReport> steps;
  bool changes_tensors = false;     // Steps of the view that it starts from count too.
  std::vector<ViewFilePtr> files;   // Sorted by path.
  std::vector<std::string> hidden;  // Weights in other forms, left out.
  OutputOptions output;
  Diagnostics diagnostics;
  Blame blame;

  // Returns a file's path relative to the mount.
  std::string path_of(const ViewFile& file) const;

  // Returns the messages of its notes, or of its other diagnostics.
  std::vector<std::string> messages(bool of_notes) const;
  std::vector<std::string> notes() const { return messages(true); }
  std::vector<std::string> warnings() const { return messages(false); }
};

// What a plan was made from, apart from the files of its sources.
struct PlanBasis {
  std::shared_ptr<const Recipe> recipe;
  std::shared_ptr<Journal> journal = std::make_shared<Journal>();
  std::map<Path, Node> merge_configs;  // The config files, as they were read.
  Watched watched;                     // The config files, and what the recipe watches.
  std::chrono::nanoseconds planning_time{};
  std::shared_ptr<Resolutions> resolutions = std::make_shared<Resolutions>();
};

// The views of `folders` that were refused, by name, each with its error.
using LeftOutViews = std::map<std::string, std::string>;

// What a mount wants planned.
struct PlanRequest {
  std::shared_ptr<Journal> journal = std::make_shared<Journal>();
  std::optional<std::set<std::string>> views = {};  // Some views of an earlier plan, or else all.
  bool is_replay = false;         // The journal is a predecessor's, and readers are waiting.
  Watched watched = {};           // It knows the earlier saves of the folders.
  bool is_recipe_proven = false;  // It has been planned before, just as it is.
};

// Every name, size and offset of a mount, made from headers and configs alone.
struct Plan {
  std::vector<View> views;
  PlanBasis basis;
  std::vector<FolderPtr> folders;  // Every source.
  std::vector<Path> inputs;        // Canonical paths of the local sources and the recipe.
  LeftOutViews left_out;
};

struct PlanOptions {
  SourceOptions sources;
  std::optional<std::string> view;  // If set, only this view is planned, at the root.
  bool strict = false;
  std::optional<std::set<std::string>> only = {};  // Views that an earlier plan had.
  bool keeps_tensors = false;
  bool allows_no_views = false;
  // Whether a refused view of `folders` is left out. If all are refused, the recipe is taken to be
  // at fault, unless it has been planned before.
  bool leaves_out_folders = false, is_recipe_proven = false;
  Watched watched = {};
  // The file that is to hold the only view. Its extension selects the view's container.
  std::optional<std::string> single_file = {};
  // Also finds the inputs of the views that `view` leaves out, since one may lie in the
  // destination.
  bool finds_all_inputs = false;
};

Plan make_plan(const Target& target, const PlanOptions& options);
// The same for a recipe that has been read. `name` is for errors.
Plan plan_recipe(std::shared_ptr<const Recipe> recipe, const std::string& name,
                 const PlanOptions& options);

// Returns the ranges that the files read from each source, sorted by the source's label.
std::vector<SourceUse> source_uses(const std::vector<ViewFilePtr>& files);
// Returns a plan that has only files. One that several views of a folder have is in the first.
Plan without_repeats(const Plan& plan);
// Returns one file for each path.
std::vector<ViewFilePtr> all_files(const Plan& plan);
// Returns the read bits of a file that tells of these files, and repeats the recipe.
mode_t mode_of_record(const std::vector<ViewFilePtr>& files, const PlanBasis& basis);
// Maps each path in a mount to its file.
using FilesByPath = std::map<std::string, ViewFilePtr>;
FilesByPath files_by_path(const Plan& plan);

}  // namespace graftfs
