// The three functions that the kernels call in libhwy. Version 1.0.3 of that library calibrates a
// timer as it is loaded, which adds about 4 ms to a start of 6 ms.
//
// Debian has no static libhwy, from which the linker would take only these functions. Loading it at
// the first kernel would still need these three definitions, and every command that computes would
// pay for the timer. Any other version of the library is linked as usual.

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
