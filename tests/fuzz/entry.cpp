#include "base/error.h"
#include "overlay/plan/watch.h"
#include "overlay/steps/step.h"
#include "tests/fuzz/fuzz.h"

// In place of the registry of steps, which would bring in the whole program: any name will do.
const graftfs::Step& graftfs::find_step(const Node& name) {
  static const Step any{};
  name.text();
  return any;
}

const std::vector<graftfs::Step>& graftfs::all_steps() {
  static const std::vector<Step> steps{{"strip"}};
  return steps;
}

// In place of this machine's folders, which a pattern would search.
void graftfs::Watched::add_file(const Path& file) { files_[file] = {}; }

std::vector<std::string> graftfs::Watched::whole_folders(const FolderPattern& pattern) {
  folders_[pattern] = {};
  return {"step-9", "run/step-10"};
}

const graftfs::Container graftfs::kSafetensors{"safetensors"}, graftfs::kNpy{"npy"},
    graftfs::kGguf{"gguf"};

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    fuzz({data, size});
  } catch (const graftfs::Error& error) {
    require(*error.what() != '\0');
  }
  return 0;
}
