#include "overlay/model/layout/name_map.h"

#include <algorithm>

#include "overlay/model/layout/experts.h"

namespace graftfs {
namespace {

Names renamed_by(const std::vector<NameRule>& rules, std::string_view name) {
  Names names;
  for (const NameRule& rule : rules) {
    const auto captures = rule.from.match(name);
    if (!captures) continue;
    for (const Template& to : rule.to) names.push_back(to.expand(*captures));
    break;
  }
  return names;
}

bool take_prefix(std::string_view& name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return false;
  name.remove_prefix(prefix.size());
  return true;
}

// The table lists the tensors that a loader joins in their order, as q before k and v.
void put_joined_in_order(std::vector<StoredRows>& rows, const std::vector<NameRule>& rules) {
  const auto place_of = [&](const StoredRows& run) {
    return std::ranges::find_if(rules,
                                [&](auto& rule) { return rule.from.matches(run.tensors.front()); });
  };
  std::ranges::stable_sort(rows, [&](const StoredRows& left, const StoredRows& right) {
    const auto one = place_of(left), other = place_of(right);
    return one != other ? one < other : natural_less(left.tensors.front(), right.tensors.front());
  });
}

// Returns false if an expert is missing.
bool put_experts_in_order(StoredRows& rows) {
  if (!rows.per_expert) return true;
  std::ranges::sort(rows.tensors, natural_less);
  const auto last = rows.tensors.empty() ? std::nullopt : cut_at_expert(rows.tensors.back());
  return last && last->number + 1 == rows.tensors.size();
}

}  // namespace

std::vector<NameMap::GgufName> by_gguf_rule(const Json& family, const char* section,
                                            std::string name, std::string_view lead) {
  if (const auto expert = cut_at_expert(name))
    name = fmt::format("{}N{}", expert->prefix, expert->rest);
  const std::string_view module = family.at(section).contains(name) ? std::string_view(name)
                                  : name.ends_with(".bias")         ? parent_of(name)
                                                                    : module_of(name);
  const std::string_view suffix = std::string_view(name).substr(module.size());
  const auto rule = family.at(section).find(module);
  if (rule == family.at(section).end()) return {};
  std::vector<NameMap::GgufName> names;
  for (const std::string_view result : split_at(rule->get_ref<const std::string&>(), ", ")) {
    const std::vector<std::string_view> words = split_at(result, " ");
    if (suffix == ".bias" && std::ranges::count(family.at("biases"), Json(words[0])) == 0)
      return {};
    names.push_back(
        {fmt::format("{}{}{}", lead, words[0], words[0].ends_with(suffix) ? "" : suffix),
         {words.begin() + 1, words.end()}});
  }
  return names;
}

Names NameMap::in_memory(std::string_view name) const {
  for (const Family* family : {layout_.overrides(), &layout_.family()}) {
    if (family == nullptr) continue;
    if (Names names = renamed_by(family->renames, name); !names.empty()) return names;
  }
  return {std::string(name)};
}

std::string_view NameMap::usual_projection(std::string_view leaf) const {
  const auto found = layout_.family().projection_synonyms.find(leaf);
  return found != layout_.family().projection_synonyms.end() ? found->second : leaf;
}

std::vector<NameMap::StackPlace> NameMap::stacks_in_memory(std::string_view name) const {
  if (!name.ends_with(".weight")) return {};
  const std::string renamed = in_memory(name).front();
  const auto expert = cut_at_expert(renamed);
  if (!expert) return {};
  const std::string_view own = usual_projection(leaf_of(module_of(renamed)));
  const std::string lead = std::string(parent_of(expert->prefix)) + ".";
  std::vector<StackPlace> stacks;
  for (const auto& [stack, parts] : layout_.family().expert_parts)
    for (size_t place = 0; place < parts.size(); ++place)
      if (usual_projection(parts[place]) == own && stack != own)
        stacks.push_back({lead + stack, place});
  // Experts without a gate have a stack of up_proj alone.
  stacks.push_back({lead + std::string(own), 0});
  return stacks;
}

std::string_view NameMap::without_prefix(std::string_view name) const {
  take_prefix(name, layout_.family().prefix + ".");
  return name;
}

std::string NameMap::modernized(std::string_view name) const {
  for (const auto& [older, newer] : layout_.family().older_endings)
    if (name.ends_with(older))
      return std::string(name.substr(0, name.size() - older.size())) + newer;
  return std::string(name);
}

std::string NameMap::canonical(std::string_view name) const {
  const Names names = in_memory(name);
  return std::string(without_prefix(names.size() == 1 ? names.front() : name));
}

Names NameMap::projections(std::string_view stack) const {
  const std::string_view leaf = leaf_of(module_of(stack));
  const auto found = layout_.family().expert_parts.find(leaf);
  return found != layout_.family().expert_parts.end() ? found->second : Names{std::string(leaf)};
}

Names NameMap::mlx_projections(std::string_view stack) const {
  const auto found = layout_.family().mlx_parts.find(leaf_of(module_of(stack)));
  return found != layout_.family().mlx_parts.end() ? found->second : projections(stack);
}

std::string NameMap::mlx_stack(std::string_view holder, std::string_view projection) const {
  const std::string_view block = leaf_of(holder) == "experts" ? parent_of(holder) : holder;
  std::string usual = Declared::path_in(block, fmt::format("switch_mlp.{}.weight", projection));
  Names names = renamed_by(layout_.family().mlx_renames, usual);
  return std::move(names.empty() ? usual : names.front());
}

bool NameMap::is_mlx_stack(std::string_view name) { return contains(name, ".switch_mlp."); }

std::optional<std::vector<NameMap::GgufName>> NameMap::in_gguf(std::string_view name) const {
  const Json& family = gguf_family(layout_.model_type());
  if (family.empty()) return std::vector<GgufName>();
  std::string_view rest = name;
  while (take_prefix(rest, "model.") || take_prefix(rest, "language_model.") ||
         take_prefix(rest, "text_model."))
    continue;
  const bool is_mtp = family.contains("mtp") && take_prefix(rest, "mtp.");
  // GLM stores its MTP head as one more layer.
  const bool is_last = family.contains("mtp_is_a_layer") && layout_.is_mtp(name);
  if (layout_.is(name, Mark::Buffer) || layout_.is(name, Mark::Tower) ||
      layout_.is(name, Mark::SeesImages) || (!is_mtp && !is_last && layout_.is_mtp(name)))
    return std::nullopt;

  const auto layer = cut_at_number(rest, [](std::string_view lead) { return lead == "layers"; });
  if (!layer && !is_mtp) return by_gguf_rule(family, "tensors", std::string(rest), "");
  // The blocks of an MTP head follow the last layer.
  uint64_t block = layer ? layer->number : 0;
  if (is_mtp)
    if (const auto counts = layout_.innermost(Setting::Layers);
        !counts.empty() && counts.front().value->is_number())
      block += counts.front().value->get<uint64_t>();
  if (layer) rest = layer->rest.substr(layer->rest.empty() ? 0 : 1);
  const bool is_of_head = !layer || (is_last && family.at("mtp").contains(module_of(rest)));
  return by_gguf_rule(family, is_of_head ? "mtp" : "layer", std::string(rest),
                      fmt::format("{}.{}.", kBlockPrefix, block));
}

std::optional<std::string> NameMap::fused_matrix(std::string_view name) const {
  const std::string_view module = module_of(name), leaf = leaf_of(module);
  const auto whole = layout_.family().fused_into.find(leaf);
  if (module == name || whole == layout_.family().fused_into.end()) return std::nullopt;
  return std::string(module.substr(0, module.size() - leaf.size())).append(whole->second);
}

std::optional<std::string> NameMap::fused_layer(std::string_view name, const Tensor& tensor) const {
  if (!is_matrix(name, tensor) && !is_stacked_experts(layout_, name, tensor)) return std::nullopt;
  const size_t experts = name.find(kExpertsWord);
  if (experts == std::string_view::npos || layout_.is(name, Mark::Norm)) return fused_matrix(name);
  return std::string(name.substr(0, experts + kExpertsWord.size()));
}

Names NameMap::modules_in_memory(std::string_view name, const Tensor& tensor) const {
  if (tensor.is_absent() || tensor.shape().size() != 2 || !layout_.is_linear(name) ||
      (layout_.has(Trait::StacksExperts) && cut_at_expert(name)))
    return {};
  Names modules;
  for (const std::string& renamed : in_memory(name))
    if (renamed != name && renamed.ends_with(".weight")) modules.emplace_back(module_of(renamed));
  return modules;
}

Names NameMap::modules_in_sglang(std::string_view name, const Tensor& tensor) const {
  if (tensor.is_absent() || !is_matrix(name, tensor) || !layout_.is_linear(name)) return {};
  std::string module(module_of(name));
  if (const auto expert = cut_at_expert(name)) {
    // SGLang looks up only a layer's first expert, by the usual projection names.
    if (expert->number != 0) return {};
    module = fmt::format("{}.{}", parent_of(module), usual_projection(leaf_of(module)));
  } else if (tensor.quantized() != nullptr) {
    // SGLang tries the class `Linear` before it looks at the parts of a fused layer.
    module = fused_matrix(name).value_or(module);
  }
  if (layout_.is(name, Mark::SglangDecoder) && layout_.is_mtp(name))
    if (const auto layer = cut_at_layer(module);
        layer && layer->number != layout_.family().sglang_mtp_layer)
      module = fmt::format("model.decoder{}", layer->rest);
  if (module == module_of(name)) return {};
  return {module};
}

Names NameMap::module_aliases(std::string_view name, const Tensor& tensor) const {
  Names modules = modules_in_memory(name, tensor);
  if (layout_.loader() == Loader::Sglang)
    std::ranges::move(modules_in_sglang(name, tensor), std::back_inserter(modules));
  return modules;
}

NameIndex::NameIndex(const Tensors& tensors, Names unstored, const ModelLayout& layout,
                     std::initializer_list<Naming> namings)
    : tensors_(tensors), unstored_(std::move(unstored)), layout_(layout) {
  for (const Naming naming : namings) {
    for (const auto& [name, tensor] : tensors)
      add(naming, name, !tensor.is_absent() && is_stacked_experts(layout, name, tensor));
    for (const std::string& name : unstored_) add(naming, name, false);
  }
}

void NameIndex::add(Naming naming, const std::string& name, bool is_stack) {
  const NameMap map = layout_.names();
  const auto expert = cut_at_expert(name);
  Names parts;
  if (naming == Naming::Memory) {
    if (expert)
      for (const auto& [stack, place] : map.stacks_in_memory(name)) add_expert(name, stack, place);
    if (!layout_.is(name, Mark::Permuted)) parts = map.in_memory(name);
  } else if (naming == Naming::LlamaCpp) {
    for (auto& each : map.in_gguf(name).value_or(std::vector<NameMap::GgufName>()))
      expert ? add_expert(name, each.name, 0) : parts.push_back(std::move(each.name));
  } else if (expert && name.ends_with(".weight")) {
    add_expert(name, map.mlx_stack(parent_of(expert->prefix), leaf_of(module_of(name))), 0);
  } else if (!expert && is_stack) {
    for (const std::string& projection : map.mlx_projections(name))
      parts.push_back(map.mlx_stack(parent_of(module_of(name)), projection));
    // Interleaved rows are not one run.
    if ((parts.size() > 1 && layout_.has(Trait::InterleavesExperts)) ||
        tensors_.contains(parts.front()))
      return;
  }
  add_parts(name, parts);
}

void NameIndex::add_expert(const std::string& name, const std::string& stack, size_t place) {
  std::vector<StoredRows>& rows = rows_[stack];
  rows.resize(std::max(rows.size(), place + 1), {{}, true});
  rows[place].tensors.push_back(name);
}

void NameIndex::add_parts(const std::string& name, const Names& parts) {
  for (size_t part = 0; part < parts.size(); ++part)
    if (parts[part] != name) rows_[parts[part]].push_back({{name}, false, parts, part});
}

std::vector<StoredRows> NameIndex::find_exactly(const std::string& name) const {
  if (const auto found = rows_.find(name); found != rows_.end()) {
    std::vector<StoredRows> rows = found->second;
    if (std::ranges::none_of(rows, &StoredRows::per_expert))
      put_joined_in_order(rows, layout_.family().renames);
    if (std::ranges::all_of(rows, put_experts_in_order)) return rows;
  }
  if (tensors_.contains(name) || std::ranges::count(unstored_, name) > 0) return {{{name}}};
  return {};
}

std::vector<StoredRows> NameIndex::find(const std::string& name) const {
  Names names{name};
  if (layout_.is_described()) {
    // A backbone lacks the prefix, and so does an adapter that was trained on one.
    const NameMap map = layout_.names();
    names.insert(names.end(), {map.in_memory(name).front(), layout_.family().prefix + "." + name,
                               std::string(map.without_prefix(name))});
    for (const auto& [other, usual] : layout_.family().other_prefixes)
      if (name.starts_with(other)) names.push_back(usual + name.substr(other.size()));
  }
  for (const std::string& each : names)
    if (std::vector<StoredRows> rows = find_exactly(each); !rows.empty()) return rows;
  return {};
}

std::string NameIndex::whole(const std::string& name) const {
  const std::vector<StoredRows> rows = find(name);
  const bool single = rows.size() == 1 && !rows[0].per_expert && rows[0].parts.size() <= 1;
  return single ? rows[0].tensors[0] : name;
}

}  // namespace graftfs
