#include <gmock/gmock.h>

#include "overlay/dialect/dialect.h"
#include "overlay/model/layout/checks.h"
#include "overlay/model/layout/experts.h"
#include "overlay/model/merge/partner.h"
#include "overlay/steps/step.h"
#include "overlay/tensor/arithmetic.h"
#include "tests/overlay/models.h"

namespace graftfs {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

Shapes numbered(std::string_view before, int count, std::string_view after) {
  Shapes shapes;
  for (int i = 0; i < count; ++i)
    shapes.push_back({fmt::format("{}.{}.{}", before, i, after), {8, 8}});
  return shapes;
}

Shapes operator+(Shapes left, const Shapes& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

std::vector<std::string_view> numbering_codes(const Checkpoint& model) {
  Diagnostics diagnostics;
  check_numbering(model.tensors, ModelLayout(model), diagnostics);
  return codes_of(diagnostics);
}

const Shapes kFourExperts = numbered("model.layers.0.mlp.experts", 4, "up_proj.weight");

TEST(Table, HasOnlyKnownKeysAndSoundPatterns) {
  EXPECT_GT(table_entries().size(), 300U);
  for (const auto& [name, text] : table_entries()) {
    const Family& family = find_family(name);
    for (int mark = 0; mark <= static_cast<int>(Mark::MergekitShared); ++mark)
      EXPECT_EQ(family.patterns(static_cast<Mark>(mark)).empty(),
                !family.has(static_cast<Mark>(mark)))
          << name;
  }
  for (const Json& entry : gguf_table()) EXPECT_NO_THROW(check_gguf_entry(entry));
}

TEST(Table, RefusesAMistypedKeyOrValue) {
  for (const char* text : {R"({"stack_experts": true})", R"({"keys": {"layer": ["n"]}})",
                           R"({"tied_by_default": "yes"})", R"({"router": "*.gate"})"})
    EXPECT_THROW(Family{Json::parse(text)}, Error) << text;
  for (const char* text : {R"({"keep_mxfp4": true})", R"({"rope": {"yarn": {"f23": {}}}})"})
    EXPECT_THROW(check_gguf_entry(Json::parse(text)), Error) << text;
}

TEST(Table, LaysAFamilyOverTheCommonDecoder) {
  EXPECT_FALSE(is_known_family("unheard_of"));
  EXPECT_EQ(find_family("unheard_of").prefix, "model");
  const Family& gpt2 = find_family("gpt2");
  EXPECT_EQ(gpt2.prefix, "transformer");
  EXPECT_TRUE(gpt2.traits.contains(Trait::TiedByDefault));
  EXPECT_THAT(gpt2.ties, ElementsAre(ElementsAre("transformer.wte.weight", "lm_head.weight")));
  EXPECT_TRUE(gpt2.marks("h.0.attn.c_attn.weight", Mark::Transposed));
  EXPECT_TRUE(gpt2.marks("h.0.ln_1.weight", Mark::Norm));
}

TEST(Layout, FindsTheKindOfANameWhateverWasAskedBefore) {
  const ModelLayout layout(model_of(Json::object(), {}));
  const Names names{"",      "7",    "a.1.b", "a.23.b", "a..b",  "a.1x.b", "a.x1.b", "a.1.2.b",
                    "a.1.c", "a.1.", "a.1",   "a.1.b.", "3.a.b", "fc0.b",  "fc1.b",  "a.00.b"};
  for (const std::string& first : names)
    for (const std::string& second : names)
      for (const std::string& name : {std::string("z"), first, std::string("z"), second})
        ASSERT_EQ(layout.kind_of(name), without_numbers(name)) << name << " after " << first;
  // This is more than a layout remembers.
  for (int i = 0; i < 10'000; ++i)
    ASSERT_EQ(layout.kind_of(fmt::format("a{0}.{0}", i)), fmt::format("a{}.0", i));
}

TEST(Layout, EveryKeyForLayersIsFollowedAndChecked) {
  for (const std::string& key : find_family("").keys.at(Setting::Layers)) {
    for (const std::string section : {"", "text_config", "llm_config"}) {
      Json config = Json::object();
      section_at(config, section)[key] = 2;
      const Checkpoint model = model_of(config, numbered("model.layers", 3, "mlp.up_proj.weight"));
      const ModelLayout layout(model);
      const auto stack = find_layer_stack(model.tensors, layout, std::nullopt);
      ASSERT_TRUE(stack);
      EXPECT_THAT(stack->count_keys, ElementsAre(Declared::path_in(section, key)));
      EXPECT_TRUE(layout.is_mtp("model.layers.2.mlp.up_proj.weight")) << key;
      EXPECT_THAT(numbering_codes(model), ElementsAre("layer-count")) << key;
    }
  }
}

TEST(Layout, EveryKeyForExpertsIsPrunedAndChecked) {
  for (const std::string& key : find_family("").keys.at(Setting::Experts)) {
    for (const std::string section : {"", "text_config", "ffn_config"}) {
      Json config = Json::object();
      section_at(config, section)[key] = 6U;
      const Checkpoint model = model_of(config, kFourExperts);
      EXPECT_THAT(numbering_codes(model), ElementsAre("expert-count")) << key;
      Diagnostics diagnostics;
      prune_expert_settings(config, ModelLayout(model), 6, {{0, 1, 2, 3}}, diagnostics);
      EXPECT_THAT(numbering_codes(model_of(config, kFourExperts)), IsEmpty()) << key;
    }
  }
}

TEST(Layout, ALayerPastTheCountIsAnMtpHeadOnlyInTheStackThatIsCounted) {
  const Checkpoint seeing = model_of({{"num_hidden_layers", 2}});
  EXPECT_FALSE(ModelLayout(seeing).is_mtp("vision_tower.encoder.layers.5.mlp.fc1.weight"));
  const Checkpoint two_stacks = model_of({{"num_hidden_layers", 2}, {"decoder_layers", 6}});
  EXPECT_FALSE(ModelLayout(two_stacks).is_mtp("model.decoder.layers.5.fc1.weight"));
}

TEST(Layout, CountsThatMeanSomethingElseAreNotWarnedOf) {
  const Shapes two_stacks =
      numbered("model.encoder.layers", 3, "mlp.w") + numbered("model.decoder.layers", 2, "mlp.w");
  EXPECT_THAT(numbering_codes(
                  model_of({{"is_encoder_decoder", true}, {"num_hidden_layers", 2}}, two_stacks)),
              IsEmpty());
  EXPECT_THAT(numbering_codes(model_of({{"model_type", "ernie4_5_vl_moe"}, {"moe_num_experts", 2}},
                                       kFourExperts)),
              IsEmpty());
  Checkpoint model = model_of({{"num_hidden_layers", 2}, {"num_nextn_predict_layers", 1}},
                              numbered("model.layers", 3, "mlp.w"));
  model.overrides = std::make_shared<const Family>(Json::parse(R"({"mtp": ["model.layers.2.*"]})"));
  EXPECT_THAT(numbering_codes(model), IsEmpty());
}

TEST(Layout, EachStackHasItsOwnCount) {
  const Checkpoint model =
      model_of({{"text_config", {{"num_hidden_layers", 2}}}, {"vision_config", {{"depth", 3}}}},
               numbered("model.layers", 2, "mlp.w") + numbered("visual.blocks", 3, "mlp.w") +
                   numbered("mm_projector.layers", 4, "w"));
  const ModelLayout layout(model);
  const auto keys_of = [&](const std::optional<std::string>& prefix) {
    return find_layer_stack(model.tensors, layout, prefix)->count_keys;
  };
  EXPECT_THAT(keys_of(std::nullopt), ElementsAre("text_config.num_hidden_layers"));
  EXPECT_THAT(keys_of("visual.blocks"), ElementsAre("vision_config.depth"));
  EXPECT_THAT(keys_of("mm_projector.layers"), IsEmpty());
  EXPECT_THAT(numbering_codes(model), IsEmpty());
}

TEST(Layout, ARecipesTowerIsNotTheCountedStack) {
  Checkpoint model = model_of({{"num_hidden_layers", 2}}, numbered("model.layers", 1, "mlp.w") +
                                                              numbered("eyes.layers", 2, "mlp.w"));
  EXPECT_THAT(numbering_codes(model), IsEmpty());
  model.overrides = std::make_shared<const Family>(Json::parse(R"({"tower": ["eyes.*"]})"));
  EXPECT_THAT(numbering_codes(model), ElementsAre("layer-count"));
}

TEST(Layout, TheRouterCheckFollowsTheRecipe) {
  const auto codes = [](const std::string& router, const char* overrides) {
    Checkpoint model =
        model_of({{"model_type", "qwen3_moe"}},
                 kFourExperts + Shapes{{"model.layers.0." + router + ".weight", {6, 8}},
                                       {"model.layers.0.mlp.shared_expert_gate.weight", {1, 8}}});
    model.overrides = std::make_shared<const Family>(Json::parse(overrides));
    return numbering_codes(model);
  };
  EXPECT_THAT(codes("mlp.gate", "{}"), ElementsAre("router-size"));
  EXPECT_THAT(codes("mlp.gate", R"({"linear": ["*.gate.weight"]})"), IsEmpty());
  EXPECT_THAT(codes("chooser", R"({"router": ["*gate.weight"]})"), IsEmpty());
  EXPECT_THAT(codes("chooser", R"({"router": ["*.chooser.weight"]})"), ElementsAre("router-size"));
}

TEST(Layout, UntyingReachesEverySectionThatHasTheFlag) {
  Checkpoint model = model_of({{"llm_config", {{"tie_word_embeddings", true}}}},
                              {{"language_model.model.embed_tokens.weight", {16, 8}}});
  const ModelLayout layout(model);
  const Ties ties(model.tensors, layout);
  EXPECT_TRUE(ties.are_on());
  EXPECT_THAT(ties.unstored(model.tensors), ElementsAre("language_model.lm_head.weight"));
  Diagnostics diagnostics;
  untie(model, ties, layout, diagnostics);
  EXPECT_TRUE(model.tensors.contains("language_model.lm_head.weight"));
  EXPECT_EQ(value_at(model.read_json(), "llm_config.tie_word_embeddings"), false);
}

TEST(MergedTies, TheOtherMembersFollowTheEmbeddingAndNotAHeadThatWasMergedApart) {
  Checkpoint model =
      model_of({{"model_type", "bart"}}, {{"model.decoder.embed_tokens.weight", {16, 8}}});
  const Tensor embedding = model.tensors.begin()->second;
  const ModelLayout layout(model);
  const MergedTies tied(model, layout,
                        [](const std::string& name) { return name == "lm_head.weight"; });
  model.tensors.at("lm_head.weight") = add_to_tensor(embedding, 1);
  Diagnostics diagnostics;
  tied.settle(
      model, [](const Ties::Group&) { return false; }, diagnostics);
  EXPECT_EQ(model.tensors.size(), 4U);
  for (const auto& [name, tensor] : model.tensors)
    EXPECT_EQ(tensor == embedding, name != "lm_head.weight") << name;
}

TEST(Dialects, AdmitTheStepsThatTheManualLists) {
  std::vector<std::string_view> refused;
  for (const Step& step : all_steps()) {
    EXPECT_NO_THROW(transformers_dialect().admit(step.name));
    try {
      llama_cpp_dialect().admit(step.name);
    } catch (const Error&) {
      refused.push_back(step.name);
    }
  }
  EXPECT_THAT(refused,
              testing::UnorderedElementsAre("experts", "blend", "cast", "concat", "split", "stack",
                                            "unstack", "permute", "resize", "config"));
}

}  // namespace
}  // namespace graftfs
