#pragma once

#include <functional>

#include "fs/engine/engine.h"
#include "overlay/plan/plan.h"

namespace graftfs {

// The hidden folder in which an export's files gather.
inline constexpr std::string_view kStagingName = ".graftfs-export";

// Whether there is a file, or a folder with something in it.
bool is_occupied(const Path& target);
// Throws unless the place is free or, if it `replaces`, may be replaced as far as can be told
// without a plan. `target` is canonical.
void check_export_place(const Path& target, bool replaces, bool as_one_file);
// Also throws if the place overlaps an input, or holds anything but one model or an earlier export
// of the same views.
void check_export_place(const Path& target, bool replaces, bool as_one_file, const Plan& plan);

struct ExportOptions {
  bool symlinks = false;
  // The plan has one file, which takes the place of the folder.
  bool as_one_file = false;
  bool replaces = false;  // An old export or model there may be replaced.
  // Gives every file the mode that the process's umask leaves, whatever its inputs have.
  bool ignores_modes = false;
  // Runs on the finished staging folder, before it is published.
  std::function<void(const Path& staging)> finish = {};
  // Called often, from any thread. It may throw, to abandon the export.
  std::function<void()> poll = [] {};
};

// Turns the links that a killed export has left in `target` into files again.
void mend_killed_export(const Path& target);

// Writes the plan's files into `folder`, which has passed check_export_place: all of them, or
// nothing.
void export_plan(Engine& engine, const Plan& plan, const Path& folder,
                 const ExportOptions& options);

}  // namespace graftfs
