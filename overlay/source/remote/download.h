#pragma once

#include "overlay/source/source_file.h"

namespace graftfs {

// Downloads what `uses` need of Hub files and the cache lacks, and checks every file that is then
// whole. With `lazy`, reads download instead. Either way, a read from now on has a deadline.
void prepare_hub_files(const std::vector<SourceUse>& uses, bool lazy);
// Like prepare_hub_files, but never waits, since readers are waiting already. What the cache has
// lost is downloaded on read.
void resume_hub_files(const std::vector<SourceUse>& uses, bool lazy);
// Hashes the Hub files that are complete and have not been checked yet.
void check_hub_files(const std::vector<const SourceFile*>& files);

}  // namespace graftfs
