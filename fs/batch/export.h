#pragma once

#include <functional>

#include "fs/engine/engine.h"
#include "overlay/plan/plan.h"

namespace graftfs {

struct ExportOptions {
  bool symlinks = false;
  // The plan has one file, which takes the place of the folder.
  bool as_one_file = false;
  bool replaces = false;  // Whatever is there already.
  // Gives every file the mode that the process's umask leaves, whatever its inputs have.
  bool ignores_modes = false;
  // Runs on the finished staging folder, before it is published.
  std::function<void(const Path& staging)> finish = {};
  // Called often, from any thread. It may throw, to abandon the export.
  std::function<void()> poll = [] {};
};

// Writes the plan's files into `folder`, which has passed check_export_place: all of them, or
// nothing.
void export_plan(Engine& engine, const Plan& plan, const Path& folder,
                 const ExportOptions& options);

}  // namespace graftfs
