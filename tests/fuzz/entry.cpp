#include "base/error.h"
#include "overlay/steps/step.h"
#include "tests/fuzz/fuzz.h"

// In place of the registry of steps, which would bring in the whole program: any name will do.
const graftfs::Step& graftfs::find_step(const Node& name) {
  static const Step any{};
  name.text();
  return any;
}

const graftfs::Container graftfs::kSafetensors{"safetensors"}, graftfs::kNpy{"npy"};

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    fuzz({data, size});
  } catch (const graftfs::Error& error) {
    require(*error.what() != '\0');
  }
  return 0;
}
