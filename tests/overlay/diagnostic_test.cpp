#include "overlay/diagnostic.h"

#include <gmock/gmock.h>

#include "base/file.h"
#include "tests/overlay/models.h"

namespace graftfs {
namespace {

using testing::ElementsAre;

// What the policy makes of one diagnostic.
std::string fate_of(const Code& code, std::vector<Loader> loaders, const Policy& policy) {
  Diagnostics diagnostics;
  diagnostics.report(code, "text").concerning(std::move(loaders));
  if (policy.apply(diagnostics)) return "refused";
  return diagnostics.all.empty() ? "dropped" : "said";
}

TEST(Policy, DecidesBySeverityAndLoader) {
  using enum Loader;
  struct Row {
    Code code;
    std::vector<Loader> loaders;
    // By default, with --strict, with --for vllm, and with both.
    std::vector<std::string> fates;
  };
  const Row rows[] = {
      {code::kStaleFiles, {}, {"said", "said", "said", "said"}},
      {code::kUnknownFamily, {}, {"said", "said", "said", "said"}},
      {code::kLayerCount, {}, {"said", "refused", "said", "refused"}},
      {code::kLoaderMisreads, {Sglang, Vllm}, {"said", "said", "refused", "refused"}},
      {code::kLoaderMisreads, {Transformers}, {"said", "said", "dropped", "dropped"}},
      {code::kIgnoredSetting, {LlamaCpp}, {"refused", "refused", "dropped", "dropped"}},
      {code::kMissingWeights, {}, {"said", "said", "refused", "refused"}},
      {code::kWeightShape, {}, {"said", "refused", "refused", "refused"}},
      {code::kUnknownPreTokenizer, {}, {"refused", "refused", "refused", "refused"}}};
  for (const Row& row : rows) {
    std::vector<std::string> fates;
    for (const Policy& policy : {Policy{}, Policy{true}, Policy{false, Vllm}, Policy{true, Vllm}})
      fates.push_back(fate_of(row.code, row.loaders, policy));
    EXPECT_EQ(fates, row.fates) << row.code.name;
    const Policy lenient{.strict = true, .allowed = {std::string(row.code.name)}};
    EXPECT_EQ(fate_of(row.code, row.loaders, lenient), "said") << row.code.name;
  }
}

TEST(Policy, NamesOnlyTheChosenLoaderAndKeepsTheWayOut) {
  Diagnostics diagnostics;
  diagnostics.report(code::kLayerGap, "a gap");
  diagnostics.report(code::kLoaderMisreads, "would misread w")
      .at("view 'a'")
      .concerning({Loader::Transformers, Loader::LlamaCpp})
      .mended_by(further_step("cast", "f16"));
  const std::optional<Error> refusal = Policy{true, Loader::LlamaCpp}.apply(diagnostics);
  ASSERT_TRUE(refusal);
  EXPECT_THAT(refusal->what(),
              testing::StartsWith("view 'a': llama.cpp would misread w (`--allow"));
  EXPECT_EQ(refusal->way_out.key, "cast");
}

TEST(Policy, DropsRepeatsButNotTheSameTextElsewhere) {
  Diagnostics diagnostics;
  for (const char* place : {"r:1", "r:2", "r:1"})
    diagnostics.report(code::kLayerGap, "gap").at(place);
  EXPECT_FALSE(Policy().apply(diagnostics));
  EXPECT_THAT(codes_of(diagnostics), ElementsAre("layer-gap", "layer-gap"));
}

TEST(Diagnostics, GatherTensorsByTheirReason) {
  Diagnostics diagnostics;
  diagnostics.leave_alone("a", "a norm");
  diagnostics.leave_alone("b", "skipped");
  diagnostics.leave_alone("c", "a norm");
  ASSERT_EQ(diagnostics.all.size(), 2U);
  EXPECT_THAT(diagnostics.all[0].tensors, ElementsAre("a", "c"));
}

TEST(Context, KeepsTheTypeOfAnErrorAndEndsAtItsPlace) {
  const auto open = [] { throw OutOfDescriptors("too many"); };
  const auto action = [&] {
    with_context("outer", [&] { with_place("r.yaml:3", [&] { with_context("shard", open); }); });
  };
  EXPECT_THAT(action, testing::ThrowsMessage<OutOfDescriptors>(
                          testing::StrEq("r.yaml:3: shard: too many")));
}

}  // namespace
}  // namespace graftfs
