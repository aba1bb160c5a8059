#pragma once

#include <functional>

#include "fs/engine/engine.h"
#include "overlay/plan/plan.h"

namespace graftfs {

struct ExportOptions {
  bool symlinks = false;
  // The plan has one file, which takes the place of the folder.
  bool as_one_file = false;
  // Runs on the finished staging folder, before it is published.
  std::function<void(const Path& staging)> finish = {};
  // Called often, from any thread. It may throw, to abandon the export.
  std::function<void()> poll = [] {};
};

// Throws unless `folder` is absent or empty.
void check_export_folder(const Path& folder);

// Writes the plan's files into `folder`, which is canonical: all of them, or nothing.
void export_plan(Engine& engine, const Plan& plan, const Path& folder,
                 const ExportOptions& options);

}  // namespace graftfs
