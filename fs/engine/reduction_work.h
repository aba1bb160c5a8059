#pragma once

#include "fs/engine/work.h"

namespace graftfs {

class Engine;

// Makes a reduction ready: from the cache, or from parts that all compute threads share.
WorkPtr reduction_work(Engine& engine, const Reduction& reduction);

}  // namespace graftfs
