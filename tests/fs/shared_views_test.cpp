#include <random>

#include "overlay/plan/plan.h"
#include "tests/fs/fixtures.h"

namespace graftfs {
namespace {

// Two shards of three layers each, with enough tensors that a header is written in many parts.
class SharedViews : public testing::Test {
 protected:
  SharedViews() {
    for (const int shard : {0, 1}) {
      HeaderWriter writer({});
      for (int i = 0; i < 900; ++i)
        writer.add(fmt::format("model.layers.{}.w\"é{}", shard * 3 + i / 300, i % 300), Dtype::U8,
                   {8});
      replace_file(folder.path / fmt::format("model-0000{}-of-00002.safetensors", shard + 1),
                   std::move(writer).finish() + pattern(7200));
    }
    replace_file(folder.path / "recipe.yaml", R"(views:
  a: {from: ., output: {index: always}}
  b: {from: ., steps: [{layers: {drop: 3}}]}
  c: {from: ., steps: [{layers: {drop: 4}}]})");
    plan = make_plan({folder.path / "recipe.yaml", {}, folder.path}, {{no_cache(), 2}});
  }

  const ViewFile& shard(size_t view, size_t number) const {
    return *plan.views[view].files[number];
  }

  const TemporaryFolder folder;
  Plan plan;
};

TEST_F(SharedViews, HoldWhatTheyDoNotChangeOnce) {
  EXPECT_EQ(shard(0, 0).tensors.data(), shard(2, 0).tensors.data());
  // Each has layer 5 as layer 4.
  EXPECT_EQ(shard(1, 1).tensors.back().named, shard(2, 1).tensors.back().named);
  EXPECT_NE(shard(1, 1).tensors.front().named, shard(2, 1).tensors.front().named);
  EXPECT_EQ(shard(1, 1).extents.size(), 2) << "the header and one run";
}

TEST_F(SharedViews, ReadAlikeInAnyParts) {
  std::mt19937_64 random(1);
  for (const ViewFilePtr& file : plan.views[2].files) {
    std::string whole(file->size, '\0');
    file->read(0, std::as_writable_bytes(std::span(whole)));
    if (file->path.ends_with(".json")) {
      EXPECT_EQ(Json::parse(whole)["weight_map"].size(), 1500);
    }
    for (int tries = 0; tries < 200; ++tries) {
      const uint64_t offset = random() % whole.size();
      std::string part(random() % std::min<uint64_t>(whole.size() - offset + 1, 20'000), '\0');
      file->read(offset, std::as_writable_bytes(std::span(part)));
      ASSERT_EQ(part, whole.substr(offset, part.size())) << file->path << " at " << offset;
    }
  }
}

}  // namespace
}  // namespace graftfs
