#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/wait.h>

#include "tests/api/views.h"

namespace graftfs::api_tests {
namespace {

using testing::HasSubstr;

constexpr uint64_t kRows = 2048, kColumns = 1024;
constexpr const char* kQuantized =
    "{from: base, steps: [quantize: {scheme: fp8, tensors: a.weight}]}";

class Library : public testing::Test {
 protected:
  Library() {
    constexpr uint64_t kBytes = 2 * kRows * kColumns;
    Json header;
    for (uint64_t at = 0; const char* name : {"a.weight", "b.weight"}) {
      header[name] = {
          {"dtype", "BF16"}, {"shape", {kRows, kColumns}}, {"data_offsets", {at, at + kBytes}}};
      at += kBytes;
    }
    std::string text = header.dump();
    const uint64_t length = 248;
    text.resize(length, ' ');
    std::filesystem::create_directory("base");
    std::ofstream("base/config.json") << "{}";
    std::ofstream("base/model.safetensors")
        << text_of(std::as_bytes(std::span(&length, 1))) << text << std::string(2 * kBytes, '<');
  }

  static graftfs_part whole(const OpenView& view, std::string_view name) {
    const auto tensors = tensors_of(view);
    const auto found = std::ranges::find(tensors, name, &graftfs_tensor::name);
    return {static_cast<size_t>(found - tensors.begin()), 0, found->size, nullptr};
  }

  // Reads the parts in one call, and returns the error or else how many bytes that computed.
  static std::string cost_of(const OpenView& view, std::vector<graftfs_part> parts) {
    const uint64_t before = graftfs_computed_bytes(view.get());
    if (graftfs_read(view.get(), parts.data(), parts.size()) != 0) return graftfs_error();
    for (const graftfs_part& part : parts) graftfs_free(part.data);
    return std::to_string(graftfs_computed_bytes(view.get()) - before);
  }

  static std::string cost_of_rows(uint64_t rows) { return std::to_string(rows * (kColumns + 2)); }

  static void overwrite_source() {
    File("base/model.safetensors", O_WRONLY).write(kMiB, bytes_of("changed"));
  }

  const Scratch scratch_;
};

TEST_F(Library, ComputesOnlyTheRowsOfASlice) {
  const OpenView view = open_view({"-"}, kQuantized);
  const size_t codes = whole(view, "a.weight").tensor;
  EXPECT_EQ(cost_of(view, {{codes, 700 * kColumns, 2 * kColumns}, {codes, 800 * kColumns, 1}}),
            cost_of_rows(3));
}

TEST_F(Library, ComputesCodesAndScalesOnceWhicheverComesFirst) {
  const OpenView view = open_view({"-"}, kQuantized);
  const graftfs_part codes = whole(view, "a.weight"), scales = whole(view, "a.weight_scale");
  EXPECT_EQ(tensors_of(view)[codes.tensor].group, tensors_of(view)[scales.tensor].group);
  EXPECT_EQ(cost_of(view, {codes, scales}), cost_of_rows(kRows));
  for (const auto& [first, second] : {std::pair{codes, scales}, {scales, codes}}) {
    EXPECT_EQ(cost_of(view, {first}), cost_of_rows(kRows));
    EXPECT_EQ(cost_of(view, {second}), "0");
  }
  EXPECT_FALSE(std::filesystem::exists("cache"));
}

TEST_F(Library, StoresWhenAskedAndUsesWhatIsStored) {
  for (const bool stores : {true, false}) {
    const OpenView view =
        stores ? open_view({"-", "--store"}, kQuantized) : open_view({"-"}, kQuantized);
    EXPECT_EQ(cost_of(view, {whole(view, "a.weight")}), cost_of_rows(stores ? kRows : 0));
  }
}

TEST_F(Library, MapsAMovedTensorPrivatelyAndBeyondTheView) {
  OpenView view = open_view({"base", "--rename", "b.*=c.*"});
  graftfs_part part = whole(view, "c.weight");
  ASSERT_EQ(graftfs_read(view.get(), &part, 1), 0);
  view.reset();
  EXPECT_THAT(read_file("/proc/self/maps", kGiB), HasSubstr("base/model.safetensors"));
  char* last = static_cast<char*>(part.data) + part.size - 1;
  EXPECT_EQ(std::exchange(*last, '!'), '<');
  graftfs_free(part.data);
  EXPECT_THAT(read_file("/proc/self/maps", kGiB), Not(HasSubstr("base/model.safetensors")));
  EXPECT_EQ(read_file("base/model.safetensors", kGiB).back(), '<');
}

TEST_F(Library, FailsOnceASourceHasChanged) {
  const OpenView view = open_view({"-"}, kQuantized);
  EXPECT_EQ(cost_of(view, {whole(view, "a.weight")}), cost_of_rows(kRows));
  overwrite_source();
  for (const char* name : {"a.weight_scale", "a.weight", "b.weight"})
    EXPECT_THAT(cost_of(view, {whole(view, name)}), HasSubstr("model.safetensors: changed"));
  EXPECT_EQ(graftfs_check(view.get()), -1);
}

TEST_F(Library, FailsInAChildOnceASourceHasChanged) {
  const OpenView view = open_view({"-"}, kQuantized);
  overwrite_source();
  const pid_t child = ::fork();
  if (child == 0)
    ::_exit(cost_of(view, {whole(view, "a.weight")}).find("has changed") == std::string::npos ? 1
                                                                                              : 0);
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(Library, NamesWhatIsWrongWithACall) {
  EXPECT_FALSE(open_view({"base", "--quantise", "fp8"}));
  EXPECT_THAT(graftfs_error(), HasSubstr("--quantize"));
  EXPECT_FALSE(open_view({"-"}, "views: {x: {from: base}, y: {from: base}}"));
  EXPECT_THAT(graftfs_error(), HasSubstr("--view"));
  const OpenView view = open_view({"base"});
  EXPECT_EQ(graftfs_write_thin_folder(view.get(), "base/thin"), -1);
  EXPECT_FALSE(std::filesystem::exists("base/thin"));
  const graftfs_part sound = whole(view, "a.weight");
  EXPECT_THAT(cost_of(view, {sound, {2, 0, 1}}), HasSubstr("no tensor 2"));
  EXPECT_THAT(cost_of(view, {sound, {0, 1, UINT64_MAX}}), HasSubstr("a.weight"));
  EXPECT_THAT(read_file("/proc/self/maps", kGiB), Not(HasSubstr("base/model.safetensors")));
}

}  // namespace
}  // namespace graftfs::api_tests
