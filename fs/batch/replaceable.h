#pragma once

// Which places an export may take. A slip of the hand must not cost more than one old model.

#include "overlay/plan/plan.h"

namespace graftfs {

// Whether there is a file, or a folder with something in it.
bool is_occupied(const Path& target);
// Throws unless the place is free or, if it `replaces`, may be replaced as far as can be told
// without a plan. `target` is canonical.
void check_export_place(const Path& target, bool replaces, bool as_one_file);
// The same, and throws if it overlaps an input, or holds anything but one model or an earlier
// export of the same views.
void check_export_place(const Path& target, bool replaces, bool as_one_file, const Plan& plan);

}  // namespace graftfs
