#pragma once

// Which of a folder's PyTorch files hold its model.

#include "overlay/format/weight_files.h"

namespace graftfs {

// One file, or an index that is still to be read. Null if the folder has none. Throws for a
// distributed checkpoint, and if several files could be the model.
std::optional<WeightFiles> find_torch_files(const Folder& folder);

// `folder` is a Python expression.
std::string deepspeed_refusal(std::string_view folder);
// As a literal of Python.
std::string python_string(std::string_view text);

}  // namespace graftfs
