#include <gmock/gmock.h>
#include <re2/re2.h>

#include "overlay/model/layout/experts.h"
#include "tests/overlay/models.h"

namespace graftfs {
namespace {

using testing::ElementsAre;

// The stored tensors that a loader's name leads back to, in the order of their rows.
Names stored_behind(const NameIndex& index, const std::string& name) {
  Names stored;
  for (const StoredRows& rows : index.find(name))
    stored.insert(stored.end(), rows.tensors.begin(), rows.tensors.end());
  return stored;
}

// A name that the rule's pattern matches.
std::string name_for(const NameRule& rule) {
  std::string name = rule.from.text();
  RE2::GlobalReplace(&name, R"(\{\w+\})", "0");
  RE2::Replace(&name, R"(\*$)", "part.weight");
  RE2::GlobalReplace(&name, R"(\*)", "part");
  return name;
}

TEST(NameMap, EveryRenameOfEveryFamilyLeadsBack) {
  size_t tried = 0;
  for (const auto& [family, text] : table_entries()) {
    for (const NameRule& rule : find_family(family).renames) {
      const std::string stored = name_for(rule);
      ASSERT_TRUE(rule.from.matches(stored)) << stored;
      const Checkpoint model = model_of({{"model_type", family}}, {{stored, {8, 8}}});
      const ModelLayout layout(model);
      if (layout.is(stored, Mark::Permuted)) continue;
      const NameIndex index(model.tensors, {}, layout, {Naming::Memory});
      for (const std::string& name : layout.names().in_memory(stored))
        EXPECT_THAT(stored_behind(index, name), ElementsAre(stored)) << family << " " << name;
      ++tried;
    }
  }
  EXPECT_GT(tried, 400U);
}

TEST(NameMap, TheExpertsOfEveryFamilyLeadBackFromTheirStacks) {
  for (const auto& [family, text] : table_entries()) {
    const Names parts = find_family(family).expert_parts.at("gate_up_proj");
    const auto expert = [](int number, const std::string& part) {
      return fmt::format("model.layers.1.mlp.experts.{}.{}.weight", number, part);
    };
    const Names stored{expert(0, parts[0]), expert(1, parts[0]), expert(0, parts[1]),
                       expert(1, parts[1])};
    Shapes shapes;
    for (const std::string& name : stored) shapes.push_back({name, {8, 8}});
    const Checkpoint model = model_of({{"model_type", family}}, shapes);
    const ModelLayout layout(model);
    const NameIndex index(model.tensors, {}, layout, {Naming::Memory, Naming::Mlx});
    const std::string stack = layout.names().stacks_in_memory(stored[0]).at(0).stack;
    EXPECT_THAT(stack, testing::EndsWith(".experts.gate_up_proj")) << family;
    EXPECT_EQ(stored_behind(index, stack), stored) << family;
    EXPECT_THAT(
        stored_behind(index, layout.names().mlx_stack("model.layers.1.mlp.experts", parts[1])),
        ElementsAre(stored[2], stored[3]))
        << family;
  }
}

TEST(NameMap, EveryRuleForLlamaCppLeadsBack) {
  size_t tried = 0;
  for (const auto& entry : gguf_table().items()) {
    for (const auto& [section, lead] :
         {std::pair{"tensors", "model."}, {"layer", "model.layers.1."}, {"mtp", "mtp."}}) {
      for (const auto& rule : value_at(gguf_family(entry.key()), section).items()) {
        std::string stored = lead + rule.key() + ".weight";
        RE2::Replace(&stored, R"(\.N\.)", ".0.");
        const Checkpoint model =
            model_of({{"model_type", entry.key()}, {"num_hidden_layers", 2}}, {{stored, {8, 8}}});
        const ModelLayout layout(model);
        const NameIndex index(model.tensors, {}, layout, {Naming::LlamaCpp});
        const auto names = layout.names().in_gguf(stored);
        ASSERT_TRUE(names && !names->empty()) << entry.key() << " " << stored;
        for (const NameMap::GgufName& each : *names)
          EXPECT_THAT(stored_behind(index, each.name), ElementsAre(stored)) << entry.key();
        ++tried;
      }
    }
  }
  EXPECT_GT(tried, 200U);
}

TEST(NameMap, GivesMixtralsExpertTheNameOfEachLoader) {
  const Checkpoint model = model_of({{"model_type", "mixtral"}});
  const ModelLayout layout(model);
  const NameMap names = layout.names();
  const std::string holder = "model.layers.3.block_sparse_moe.experts",
                    stored = holder + ".0.w3.weight";
  const NameMap::StackPlace in_memory = names.stacks_in_memory(stored).at(0);
  EXPECT_EQ(in_memory.stack, "model.layers.3.mlp.experts.gate_up_proj");
  EXPECT_EQ(in_memory.place, 1U);
  EXPECT_EQ(names.mlx_stack(holder, "w3"),
            "model.layers.3.block_sparse_moe.switch_mlp.up_proj.weight");
  EXPECT_EQ(names.in_gguf(stored)->at(0).name, "blk.3.ffn_up_exps.weight");
  EXPECT_THAT(names.modules_in_sglang(stored, Tensor(Dtype::U8, {2, 2}, zero_data(4))),
              ElementsAre(holder + ".0.up_proj"));
}

TEST(NameMap, TellsWhatLlamaCppDoesWithoutFromWhatItHasNoPlaceFor) {
  const Checkpoint model =
      model_of({{"model_type", "qwen3_5"}, {"text_config", {{"num_hidden_layers", 4}}}});
  const ModelLayout layout(model);
  const NameMap names = layout.names();
  EXPECT_FALSE(names.in_gguf("model.visual.blocks.0.attn.qkv.weight"));
  EXPECT_TRUE(names.in_gguf("model.layers.0.unheard_of.weight")->empty());
  EXPECT_TRUE(names.in_gguf("model.layers.0.mlp.up_proj.bias")->empty());
  const auto norm = names.in_gguf("mtp.layers.0.input_layernorm.weight");
  EXPECT_EQ(norm->at(0).name, "blk.4.attn_norm.weight");
  EXPECT_THAT(norm->at(0).transforms, ElementsAre("plus_one"));
}

TEST(NameIndex, FindsNoStackThatLacksAnExpert) {
  const Checkpoint model = model_of(
      {{"model_type", "qwen3_moe"}},
      {{"m.experts.0.down_proj.weight", {8, 8}}, {"m.experts.2.down_proj.weight", {8, 8}}});
  const ModelLayout layout(model);
  EXPECT_TRUE(
      NameIndex(model.tensors, {}, layout, {Naming::Memory}).find("m.experts.down_proj").empty());
}

}  // namespace
}  // namespace graftfs
