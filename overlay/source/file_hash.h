#pragma once

#include <vector>

#include "base/progress.h"
#include "overlay/source/source_file.h"
#include "overlay/source/stash.h"

namespace graftfs {

// The SHA-256 of a file's content. The file is read only if neither it nor `stash`, which may be
// null, knows the hash.
Digest file_sha256(const SourceFile& file, Stash* stash);

// The same for many files, in their order: read in parallel, under one progress bar.
std::vector<Digest> file_sha256s(const std::vector<const SourceFile*>& files, Stash* stash,
                                 unsigned threads);

// Reads the whole file, whatever is remembered.
Digest hash_content(const SourceFile& file, Progress& progress);

// The same stash, except that every file is hashed again. Rot leaves a file's identity as it was.
std::shared_ptr<Stash> without_remembered_hashes(std::shared_ptr<Stash> stash);

}  // namespace graftfs
