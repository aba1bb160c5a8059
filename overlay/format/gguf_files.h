#pragma once

// Finding a GGUF model's files, and making one model of the parts of a split one.

#include "overlay/format/weight_files.h"

namespace graftfs {

// Null if the folder has none. Throws if it has several models, or lacks a part of one.
std::optional<WeightFiles> find_gguf_files(Folder& folder);

// Throws unless the parts, in order, agree that they are one whole model.
GgufModel join_gguf_parts(const std::vector<const ShardContents*>& parts);

}  // namespace graftfs
