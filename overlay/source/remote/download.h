#pragma once

#include "overlay/source/source_file.h"

namespace graftfs {

// Downloads what `uses` need of Hub files and the cache lacks, and checks every file that is then
// whole. With `lazy`, reads download instead. Either way, a read from now on has a deadline.
void prepare_hub_files(const std::vector<SourceUse>& uses, bool lazy);

}  // namespace graftfs
