// The three functions that the kernels call in libhwy. Version 1.0.3 of that library calibrates a
// timer as it is loaded, which takes longer than the rest of the program's start.

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "codec/cpu_targets.h"

namespace hwy {

int64_t SupportedTargets() { return graftfs::cpu_targets(); }

ChosenTarget& GetChosenTarget() {
  static ChosenTarget chosen;
  return chosen;
}

void Abort(const char* file, int line, const char* format, ...) {
  std::fprintf(stderr, "%s:%d: ", file, line);
  va_list values;
  va_start(values, format);
  std::vfprintf(stderr, format, values);
  va_end(values);
  std::abort();
}

}  // namespace hwy
