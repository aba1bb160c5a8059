#pragma once

#include "overlay/plan/plan.h"

namespace graftfs {

// Plans the view that a thin folder stands for, at the root. Throws unless it has the bytes that
// it had when the folder was written. Of `target`, only the loader and the allowed codes count, and
// they only change what is refused.
Plan plan_thin_folder(const Path& record, const Target& target, const PlanOptions& options);

// The same view as a model for further steps. What it reads becomes part of `sources`.
Checkpoint load_thin_folder(const Path& record, Sources& sources);

Digest content_sha256(const ViewFile& file);

}  // namespace graftfs
