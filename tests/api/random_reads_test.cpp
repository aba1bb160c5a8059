#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <sys/wait.h>

#include <future>

#include "tests/api/views.h"

namespace graftfs::api_tests {
namespace {

using eager::below;
using eager::Random;

// Reads batches of whole tensors and of runs, into its own memory or the library's. Returns what
// went wrong, if anything.
std::string read_at_random(const OpenView& view, const StoredTensors& expected, uint64_t seed) {
  Random random(seed);
  const auto tensors = tensors_of(view);
  for (size_t round = 0; round < tensors.size() + 4; ++round) {
    std::vector<graftfs_part> parts(1 + below(random, 4));
    std::vector<std::string> own(parts.size());
    for (size_t i = 0; i < parts.size(); ++i) {
      graftfs_part& part = parts[i];
      // Neighbours are often made by one job.
      part.tensor = (round + below(random, i + 1)) % tensors.size();
      part.size = tensors[part.tensor].size;
      if (i > 0 && below(random, 3) > 0) {
        part.offset = below(random, part.size + 1);
        part.size = below(random, part.size - part.offset + 1) >> below(random, 8);
      }
      if (below(random, 2) == 0) continue;
      const size_t misalignment = below(random, 3);
      own[i].resize(misalignment + part.size + 1);
      part.data = &own[i][misalignment];
    }
    if (graftfs_read(view.get(), parts.data(), parts.size()) != 0) return graftfs_error();
    for (size_t i = 0; i < parts.size(); ++i) {
      const graftfs_part& part = parts[i];
      const char* name = tensors[part.tensor].name;
      const bool is_equal =
          std::string_view(static_cast<char*>(part.data), part.size) ==
          std::string_view(expected.at(name).bytes).substr(part.offset, part.size);
      // Neither another reader nor the source may see this.
      std::memset(part.data, '?', part.size);
      if (own[i].empty()) graftfs_free(part.data);
      if (!is_equal || (!own[i].empty() && own[i].back() != '\0'))
        return fmt::format("{}: {} bytes at {} differ", name, part.size, part.offset);
    }
  }
  return graftfs_check(view.get()) == 0 ? "" : graftfs_error();
}

void check_view(Random& random, const StoredTensors& expected) {
  std::vector<const char*> words{"recipe.json", "--threads", below(random, 2) == 0 ? "1" : "3"};
  if (below(random, 2) == 0) words.push_back("--store");
  OpenView view = open_view(words);
  RC_ASSERT(std::string(view ? "" : graftfs_error()).empty());
  RC_ASSERT(tensors_of(view).size() == expected.size());
  for (const graftfs_tensor& tensor : tensors_of(view)) {
    const StoredTensor& stored = expected.at(tensor.name);
    RC_ASSERT(std::string(tensor.dtype) == stored.dtype);
    RC_ASSERT(Shape(tensor.shape, tensor.shape + tensor.rank) == stored.shape);
    RC_ASSERT(tensor.size == stored.bytes.size());
  }

  std::vector<std::future<std::string>> readers(3);
  for (auto& reader : readers)
    reader = std::async(std::launch::async, read_at_random, std::cref(view), std::cref(expected),
                        random());
#ifdef GRAFTFS_SANITIZED
  // A sanitizer's own locks do not survive a fork while another thread is running.
  for (auto& reader : readers) reader.wait();
#endif
  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(60);
    const std::string fault = read_at_random(view, expected, random());
    std::fputs(fault.c_str(), stderr);
    view.reset();
    ::_exit(fault.empty() ? 0 : 1);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  RC_ASSERT(status == 0);
  for (auto& reader : readers) RC_ASSERT(reader.get() == std::string());
  RC_ASSERT(read_at_random(view, expected, random()) == std::string());
}

void check_random_recipe() {
  Random random(
      *rc::gen::noShrink(rc::gen::resize(rc::kNominalSize, rc::gen::arbitrary<uint64_t>())));
  const Scratch scratch;
  eager::write_random_recipe(random, scratch.root);
  RC_LOG() << read_file("recipe.json", kMiB) << '\n';
  RC_ASSERT(run_graftfs("export recipe.json out --cache-size 0"));
  const StoredTensors expected = read_export("out");
  check_view(random, expected);
  check_view(random, expected);  // From whatever the first has stored.
}

TEST(RandomRecipes, ReadAsTheirExportFromThreadsAndAfterFork) {
  EXPECT_TRUE(rc::check(check_random_recipe));
}

}  // namespace
}  // namespace graftfs::api_tests
