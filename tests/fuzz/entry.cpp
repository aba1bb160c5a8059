#include "base/error.h"
#include "overlay/steps/step.h"
#include "tests/fuzz/fuzz.h"

// In place of the table of steps, which would bring in the whole program: any name will do.
graftfs::Step* graftfs::find_step(const Node& name) {
  name.text();
  return nullptr;
}

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    fuzz({data, size});
  } catch (const graftfs::Error& error) {
    require(*error.what() != '\0');
  }
  return 0;
}
