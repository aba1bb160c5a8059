#pragma once

#include "overlay/model/checkpoint.h"

namespace graftfs {

// A folder with a card is for the Hub, but a trainer's folder also has logs, scripts and tokens.
// This keeps only the files that loaders read or that the recipe names, and shortens their paths.
void keep_publishable_files(Checkpoint& model, Diagnostics& diagnostics);

}  // namespace graftfs
