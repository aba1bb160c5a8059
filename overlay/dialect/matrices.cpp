#include "overlay/dialect/matrices.h"

#include <algorithm>

#include "base/text.h"
#include "overlay/dialect/dialect.h"
#include "overlay/dialect/rotations.h"
#include "overlay/model/layout/experts.h"
#include "overlay/model/layout/ties.h"

namespace graftfs {
namespace {

constexpr auto kFusedInGguf = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"attn_q", "attn_qkv"},
    {"attn_k", "attn_qkv"},
    {"attn_v", "attn_qkv"},
    {"attn_qkv", "attn_qkv_gate"},
    {"attn_gate", "attn_qkv_gate"},
    {"attn_k_b", "attn_kv_b"},
    {"ssm_alpha", "ssm_beta_alpha"},
    {"ssm_beta", "ssm_beta_alpha"},
    {"ffn_gate_exps", "ffn_gate_up_exps"},
    {"ffn_up_exps", "ffn_gate_up_exps"},
});

std::shared_ptr<const ModelLayout> layout_for_names(const Checkpoint& model) {
  if (model.dialect->has_config()) return std::make_shared<ModelLayout>(model);
  Checkpoint named;
  named.write_json(config_by_keys(model));
  return std::make_shared<ModelLayout>(named);
}

// Returns the same for all the experts that one stack would hold.
std::string key_of_set(const std::string& name) {
  const auto expert = cut_at_expert(name);
  return expert ? fmt::format("{}0{}", expert->prefix, expert->rest) : name;
}

}  // namespace

uint64_t MatrixSet::count() const {
  if (is_apart) return members.rbegin()->first + 1;
  const Tensor& tensor = holder(0)->second;
  return tensor.is_absent() ? 0 : tensor.shape().size() == 3 ? tensor.shape()[0] : 1;
}

uint64_t MatrixSet::columns(uint64_t place) const {
  const Tensors::value_type* entry = holder(place);
  if (entry == nullptr || entry->second.is_absent() || entry->second.shape().empty()) return 0;
  const Shape& shape = entry->second.shape();
  return shape[shape.size() - (is_transposed ? 2 : 1)];
}

const Tensors::value_type* MatrixSet::holder(uint64_t place) const {
  const auto found = members.find(is_apart ? place : 0);
  return found != members.end() ? found->second : nullptr;
}

bool MatrixSet::is_latent_part() const {
  return has_gguf_name() && is_one_of(leaf_of(module_of(name)), {"attn_k_b", "attn_v_b"});
}

MatrixIndex::MatrixIndex(const Checkpoint& model) : layout_(layout_for_names(model)) {
  add(model.tensors);
  const Ties ties(model.tensors, layout());
  std::optional<Rotations> rotations;
  for (auto& [key, set] : sets_) {
    const Tensor& tensor = set.members.begin()->second->second;
    if (!set.is_apart && !tensor.is_absent())
      set.is_transposed = is_stacked_experts(layout(), key, tensor)
                              ? is_transposed_stack(model.tensors, layout(), key)
                              : tensor.shape().size() >= 2 && layout().is(key, Mark::Transposed);
    if (!model.dialect->has_config()) {
      if (key == "token_embd.weight" && !sets_.contains("output.weight"))
        set.aliases.emplace_back("output");
    } else if (const Ties::Group* group = ties.are_on() ? ties.group_of(key) : nullptr) {
      for (const std::string& member : *group) add_aliases(set, member);
    }
    if (!set.is_dealt) continue;
    // A rotation mixes the columns, so llama.cpp reorders the input in their stead.
    if (Diagnostics unheard; !rotations) rotations = find_rotations(model, unheard);
    set.is_dealt = !rotations->tensors.contains(key);
  }
  list_aliases();
}

MatrixIndex::MatrixIndex(const Tensors& tensors, const MatrixIndex& other)
    : layout_(other.layout_) {
  add(tensors);
  list_aliases();
}

void MatrixIndex::add(const Tensors& tensors) {
  for (const auto& entry : tensors) {
    const auto expert = cut_at_expert(entry.first);
    const auto [place, is_new] = sets_.try_emplace(
        key_of_set(entry.first), MatrixSet{this, entry.first, expert.has_value()});
    place->second.members.emplace(expert ? expert->number : 0, &entry);
    if (is_new) add_aliases(place->second, place->first);
  }
}

void MatrixIndex::add_aliases(MatrixSet& set, const std::string& name) const {
  const auto add = [&](std::string_view alias) { append_new(set.aliases, module_of(alias)); };
  add(name);
  if (!set.has_gguf_name()) {
    const NameMap map = layout().names();
    for (const std::string& loaded : map.in_memory(name)) add(map.without_prefix(loaded));
    add(map.without_prefix(name));
    auto in_gguf = map.in_gguf(name).value_or(std::vector<NameMap::GgufName>());
    const std::string_view module = module_of(name);
    const Tensor& tensor = set.members.begin()->second->second;
    // MLX has a stack for each projection, so its names serve all the other forms of experts.
    if (const auto expert = cut_at_expert(name); expert && !name.ends_with(".bias")) {
      add(map.mlx_stack(parent_of(expert->prefix), leaf_of(module)));
      for (const NameMap::StackPlace& each : map.stacks_in_memory(name))
        add(map.without_prefix(each.stack));
    } else if (is_routed_expert(name) || NameMap::is_mlx_stack(name) ||
               (!tensor.is_absent() && is_stacked_experts(layout(), name, tensor))) {
      for (const Names& projections : {map.projections(name), map.mlx_projections(name)})
        for (const std::string& projection : projections)
          if (!NameMap::is_mlx_stack(name) && !name.ends_with(".bias"))
            add(map.mlx_stack(parent_of(module), projection));
      if (const auto layer = cut_at_layer(name); layer && in_gguf.empty())
        in_gguf = map.in_gguf(fmt::format("{}.{}.mlp.experts.0.{}.weight", layer->prefix,
                                          layer->number, leaf_of(module)))
                      .value_or(in_gguf);
    }
    for (const NameMap::GgufName& each : in_gguf) {
      add(each.name);
      set.is_dealt |= std::ranges::count(each.transforms, kDealtColumns) > 0;
    }
  }
  for (const std::string& alias : set.aliases)
    for (const auto& [part, whole] : kFusedInGguf)
      if (leaf_of(alias) == part)
        append_new(set.wholes, Declared::path_in(parent_of(alias), whole));
}

void MatrixIndex::list_aliases() {
  for (const auto& [key, set] : sets_) {
    for (const std::string& alias : set.aliases) {
      std::vector<const MatrixSet*>& known = by_alias_[alias];
      known.insert(alias == set.aliases.front() ? known.begin() : known.end(), &set);
    }
    for (const std::string& whole : set.wholes) by_whole_[whole].push_back(&set);
  }
}

MatrixPlace MatrixIndex::locate(const std::string& tensor, uint64_t place) const {
  const auto expert = cut_at_expert(tensor);
  return {&sets_.at(key_of_set(tensor)), expert ? expert->number : place};
}

std::vector<const MatrixSet*> MatrixIndex::find(const MatrixSet& other) const {
  std::vector<const MatrixSet*> found;
  const auto look_up = [&](const Names& names, const auto& table) {
    for (const std::string& name : names)
      if (const auto known = table.find(name); known != table.end())
        for (const MatrixSet* set : known->second) append_new(found, set);
  };
  look_up(other.aliases, by_alias_);
  look_up(other.wholes, by_alias_);
  look_up(other.aliases, by_whole_);
  return found;
}

}  // namespace graftfs
