#include "overlay/dialect/gguf/projector_table.h"

#include <architecture_table.h>
#include <fmt/format.h>

#include <algorithm>

#include "overlay/dialect/gguf/conversion.h"
#include "overlay/model/layout/checks.h"
#include "overlay/model/layout/inventory.h"

namespace graftfs {
namespace {

std::vector<uint64_t> deepstack_by_keys(const GgufModel& gguf) {
  std::vector<uint64_t> blocks;
  const auto key = gguf.keys.find(gguf.own_key(kDeepstackKey));
  if (key == gguf.keys.end() || key->second.count().value_or(UINT64_MAX) > kMaxGgufLayers)
    return blocks;
  const Json flags = key->second.json();
  for (size_t block = 0; block < flags.size(); ++block)
    if (flags[block] == true) blocks.push_back(block);
  return blocks;
}

// The shapes that a projector's keys imply.
class TowerShapes {
 public:
  TowerShapes(const GgufModel& gguf, const Json& family)
      : family_(family),
        sides_(counts_of(gguf, family),
               Json{{"defaults", Json::object()}, {"derived", family.at("sides")}}) {}

  std::vector<Side> of(std::string_view module, bool is_bias) const {
    std::vector<Side> shape;
    for (const std::string_view side :
         split_at(family_.at("shapes").at(module).get_ref<const std::string&>(), ", ")) {
      const Json length = sides_.evaluate(fmt::format("{} | null", side));
      shape.push_back(length.is_number() && length < kMaxBytes ? Side(length.get<uint64_t>())
                                                               : Side());
    }
    if (is_bias) shape.resize(1);
    return shape;
  }

 private:
  static Json counts_of(const GgufModel& gguf, const Json& family) {
    Json counts = Json::object();
    for (const auto& key : family.at("u32").items())
      if (const uint64_t count = gguf.count(key.key())) counts[key.key()] = count;
    return counts;
  }

  const Json& family_;
  ModelSettings sides_;
};

// Returns the module whose work llama.cpp gives a tensor.
std::string_view module_as_read(std::string_view name, const Checkpoint& projector,
                                const Json& family) {
  const std::string_view module = projector_module(name);
  if (!family.contains("swaps_ffn") || !module.starts_with("ffn_")) return module;
  const auto down =
      projector.tensors.find(fmt::format("{}.ffn_down.weight", parent_of(parent_of(name))));
  if (down == projector.tensors.end() || down->second.shape().empty() ||
      down->second.shape().back() != gguf_of(projector).count("vision.embedding_length"))
    return module;
  return module == "ffn_up" ? "ffn_down" : "ffn_up";
}

}  // namespace

const ByName<Json>& projector_families() {
  static const auto families = [] {
    const Json table = Json::parse(kProjectorArchitectures);
    ByName<Json> merged;
    for (const auto& entry : table.items())
      if (entry.key().find_first_of("*+") != 0)
        merged.emplace(entry.key(), merged_entry(table, entry.key()));
    return merged;
  }();
  return families;
}

const Json* projector_family(const GgufModel& gguf) {
  const Json type = gguf_scalar(gguf.keys, gguf.own_key(kProjectorTypeKey));
  for (const auto& entry : projector_families())
    if (entry.second.at("architecture") == type) return &entry.second;
  return nullptr;
}

std::vector<TowerTensor> tower_tensors(const Json& family, uint64_t blocks,
                                       const std::vector<uint64_t>& deepstack) {
  if (blocks > kMaxGgufLayers)
    fail("a projector may have at most {} blocks, and not {}", kMaxGgufLayers, blocks);
  std::vector<TowerTensor> all;
  const auto add = [&](const char* section, const std::string& from, const std::string& to) {
    for (const auto& rule : value_at(family, section).items()) {
      const std::string& module = rule.key();
      const bool is_whole = module.ends_with("weight") || module.ends_with("bias");
      for (const std::string& name :
           is_whole ? Names{module} : Names{module + ".weight", module + ".bias"})
        if (auto targets = by_gguf_rule(family, section, name, to); !targets.empty())
          all.push_back({from + name, std::move(targets)});
    }
  };
  add("tensors", "", "");
  for (uint64_t block = 0; block < blocks; ++block)
    add("layer", fmt::format("{}.{}.", text_at(family, "blocks"), block),
        fmt::format("v.{}.{}.", kBlockPrefix, block));
  for (size_t place = 0; place < deepstack.size(); ++place)
    add("deepstack", fmt::format("deepstack_merger_list.{}.", place),
        fmt::format("v.deepstack.{}.", deepstack[place]));
  return all;
}

std::string_view projector_module(std::string_view name) {
  // The second frame's patches are "v.patch_embd.weight.1".
  const std::string_view module =
      name.substr(0, std::min(name.find(".weight"), name.find(".bias")));
  return name.starts_with("v.") && cut_at_layer(module) ? leaf_of(module) : module;
}

void check_tower(const Checkpoint& projector, const Json& family, Diagnostics& diagnostics) {
  const GgufModel& gguf = gguf_of(projector);
  const TowerShapes shapes(gguf, family);
  Names missing;
  bool all_fit = true;
  for (const TowerTensor& each :
       tower_tensors(family, gguf.count(kProjectorBlocksKey), deepstack_by_keys(gguf))) {
    for (const NameMap::GgufName& target : each.targets) {
      const auto found = projector.tensors.find(target.name);
      if (found == projector.tensors.end()) {
        missing.push_back(target.name);
        continue;
      }
      const Shape& shape = found->second.shape();
      const std::vector<Side> wanted =
          shapes.of(module_as_read(target.name, projector, family), target.name.ends_with(".bias"));
      const auto is_met = [](uint64_t side, Side own) { return side == own.value_or(side); };
      if (std::ranges::equal(shape, wanted, is_met) || !std::exchange(all_fit, false)) continue;
      Names sides;
      for (const Side& side : wanted) sides.push_back(side ? std::to_string(*side) : "*");
      diagnostics.report(code::kWeightShape, "{} is {}, but the tower's settings make it [{}]",
                         target.name, shape_text(shape), fmt::join(sides, ", "));
    }
  }
  if (!missing.empty())
    diagnostics.report(code::kMissingWeights, "the projector lacks {}", some_names(missing));
}

}  // namespace graftfs
