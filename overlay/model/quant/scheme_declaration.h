#pragma once

#include "codec/scheme.h"
#include "overlay/model/quant/declaration.h"

namespace graftfs {

// What the scheme's own tools write into a config, with nothing ignored yet.
Declaration scheme_declaration(const Scheme::Facts& scheme);

}  // namespace graftfs
