#pragma once

// The record of where a plan's files came from. docs/reference/formats.md gives its format.

#include <map>

#include "overlay/plan/plan.h"
#include "overlay/report/verdict.h"
#include "overlay/source/cache_store.h"

namespace graftfs {

// Throws if a manifest cannot go to `path`, or would change an input there.
void check_manifest_path(const Plan& plan, const Path& path);

// Lists the files that have a hash. Other hashes come from `cache`, which may be null, or from
// reading the sources.
void write_manifest(const Plan& plan, const FileHashes& hashes, const Path& path, CacheStore* cache,
                    unsigned threads);

// Hashes the files of `plan` as they were written to `folder`, and adds the manifest there.
void add_manifest(const Plan& plan, const Path& folder, CacheStore* cache, unsigned threads);

}  // namespace graftfs
