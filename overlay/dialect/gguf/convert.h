#pragma once

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

struct Conversion {
  Checkpoint model;  // Its matrices have the dtypes that they had.
  std::vector<std::string> notes;
  std::vector<std::string> misreads;  // Settings that llama.cpp will not follow.
  std::vector<std::string> advice;
};

// A model of transformers as llama.cpp wants it. Throws, with the cause, if that cannot be done.
Conversion convert_to_gguf(const Checkpoint& source, const Architecture& architecture);

}  // namespace graftfs
