#include <fcntl.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <unistd.h>

#include <cstring>
#include <future>

#include "base/error.h"
#include "tests/eager_model.h"

namespace graftfs {
namespace {

using eager::below;
using eager::Random;

// A folder to work in, and a mount that ends with it.
class Workspace {
 public:
  Workspace() { std::filesystem::create_directories(root / "mnt"); }
  ~Workspace() {
    if (mounted_) graftfs("unmount mnt --force");
    std::filesystem::remove_all(root);
  }

  bool mount(const std::string& flags) {
    return mounted_ = graftfs("mount recipe.json mnt --cache cache " + flags);
  }
  bool unmount() { return !(mounted_ = !graftfs("unmount mnt")); }

  const Path root =
      std::filesystem::temp_directory_path() / fmt::format("graftfs-property-{}", ::getpid());

 private:
  bool graftfs(const std::string& arguments) const {
    return std::system(fmt::format("cd '{}' && timeout 60 '{}' {} --log-level error", root.native(),
                                   GRAFTFS_PROGRAM, arguments)
                           .c_str()) == 0;
  }

  bool mounted_ = false;
};

// What the shard must hold, given its header. Its tensors are taken out of `unseen`.
std::string expected_shard(const Path& path, eager::Model& unseen) {
  const File file(path, O_RDONLY);
  uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  std::string bytes(sizeof length + length, '\0');
  file.read(0, std::as_writable_bytes(std::span(bytes)));
  const size_t data_start = bytes.size();
  Json header = Json::parse(bytes.substr(sizeof length));
  header.erase("__metadata__");
  uint64_t covered = 0;
  for (const auto& item : header.items()) {
    RC_ASSERT(unseen.contains(item.key()));
    const eager::Array array = std::move(unseen.extract(item.key()).mapped());
    const Json& entry = item.value();
    const uint64_t begin = entry["data_offsets"][0], end = entry["data_offsets"][1];
    RC_ASSERT(entry["dtype"].get<std::string>() == std::string(dtype_name(array.dtype)));
    RC_ASSERT(entry["shape"].get<Shape>() == array.shape);
    RC_ASSERT(end - begin == array.bytes.size());
    bytes.resize(std::max(bytes.size(), data_start + end));
    bytes.replace(data_start + begin, end - begin, text_of(array.bytes));
    covered += end - begin;
  }
  RC_ASSERT(data_start + covered == std::filesystem::file_size(path));
  return bytes;
}

// Returns what went wrong, if anything.
std::string read_at_random(const std::map<Path, std::string>& shards, uint64_t seed, int flags) {
  Random random(seed);
  for (const auto& [path, expected] : shards) {
    const File file(path, O_RDONLY | flags);
    for (int left = 12; left >= 0; --left) {
      const uint64_t offset = left == 0 ? 0 : below(random, expected.size() + 1);
      std::string got(
          left == 0 ? expected.size() + 1 : below(random, uint64_t{2} << below(random, 21)), '\0');
      const size_t length = got.size();
      const ssize_t count = ::pread(file.fd(), got.data(), length, static_cast<off_t>(offset));
      got.resize(std::max<ssize_t>(count, 0));
      if (count < 0 || got != expected.substr(offset, length))
        return fmt::format("{}: {} bytes at {} differ; read gave {}", path.native(), length, offset,
                           count);
    }
  }
  return "";
}

void check_mount(Random& random, Workspace& workspace, eager::Model unseen) {
  // With O_DIRECT the daemon sees the very offsets asked for. Passthrough would want them aligned.
  const bool direct = below(random, 2) == 0;
  RC_ASSERT(workspace.mount(fmt::format("--threads {} {} {}", 1 + below(random, 3),
                                        direct ? "-o nopassthrough" : "",
                                        below(random, 4) == 0 ? "--cache-size 0" : "")));
  std::map<Path, std::string> shards;
  for (const auto& entry : std::filesystem::directory_iterator(workspace.root / "mnt"))
    if (entry.path().extension() == ".safetensors")
      shards[entry.path()] = expected_shard(entry.path(), unseen);
  RC_ASSERT(unseen.empty());
  std::vector<std::future<std::string>> readers;
  for (const int flags : {0, 0, O_DIRECT, O_DIRECT})
    readers.push_back(std::async(std::launch::async, read_at_random, std::cref(shards), random(),
                                 direct ? flags : 0));
  for (auto& reader : readers) RC_ASSERT(reader.get() == std::string());
  RC_ASSERT(workspace.unmount());
}

void check_random_view() {
  Random random(
      *rc::gen::noShrink(rc::gen::resize(rc::kNominalSize, rc::gen::arbitrary<uint64_t>())));
  Workspace workspace;
  const eager::Model model = eager::write_random_recipe(random, workspace.root);
  RC_LOG() << read_file(workspace.root / "recipe.json", kMiB) << '\n';
  check_mount(random, workspace, model);
  check_mount(random, workspace, model);  // From whatever the first has cached.
}

TEST(RandomViews, ReadLikeAnEagerModelFromSeveralThreads) {
  if (::geteuid() != 0 && std::getenv("CI") == nullptr && ::access("/dev/fuse", W_OK) != 0)
    GTEST_SKIP() << "it needs /dev/fuse";
  EXPECT_TRUE(rc::check(check_random_view));
}

}  // namespace
}  // namespace graftfs
