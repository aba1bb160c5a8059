// One libFuzzer program holds every target. Usage: fuzzer --target=NAME [LIBFUZZER ARGUMENT...]

#include <glob.h>

#include <cstdio>
#include <map>
#include <string>

#include "base/error.h"
#include "tests/fuzz/fuzz.h"

namespace {

FuzzTarget chosen_target;

std::map<std::string, FuzzTarget>& targets_by_flag() {
  static std::map<std::string, FuzzTarget> targets;
  return targets;
}

}  // namespace

bool add_fuzz_target(std::string_view name, FuzzTarget target) {
  return targets_by_flag().emplace("--target=" + std::string(name), target).second;
}

// A recipe's `folders` would search this machine, so here no pattern matches.
extern "C" int glob(const char*, int, int (*)(const char*, int), glob_t*) noexcept {
  return GLOB_NOMATCH;
}

// libFuzzer ignores flags that start with two dashes.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** words) {
  const auto found = targets_by_flag().find(*count > 1 ? (*words)[1] : "");
  if (found == targets_by_flag().end()) {
    std::fputs("The first argument must be one of:\n", stderr);
    for (const auto& [flag, target] : targets_by_flag()) std::fprintf(stderr, "%s\n", flag.c_str());
    std::exit(2);
  }
  chosen_target = found->second;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    chosen_target({data, size});
  } catch (const graftfs::Error& error) {
    require(*error.what() != '\0');
  }
  return 0;
}
