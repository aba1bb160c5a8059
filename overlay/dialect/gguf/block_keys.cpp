#include "overlay/dialect/gguf/block_keys.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "codec/gguf.h"
#include "overlay/model/layout/family.h"
#include "overlay/tensor/arithmetic.h"

namespace graftfs {
namespace {

// Whether it is an array of the architecture's that has an entry for each block, given the right
// length. The others may have that length by chance.
bool may_be_by_block(const GgufModel& gguf, std::string_view key, const GgufValue& value) {
  return value.count() > 0 && key.starts_with(gguf.own_key("")) &&
         !contains_any(key, {"rope.dimension_sections", "rope.section_order", "classifier.",
                             "decision.", "target_layers", "adapters.", ".ple.", "source_layers"});
}

// Returns how many tensors each block has.
std::map<uint64_t, uint64_t> block_sizes(const auto& tensors) {
  std::map<uint64_t, uint64_t> sizes;
  for (const auto& entry : tensors)
    if (const auto block = block_of(entry.first)) ++sizes[block->number];
  return sizes;
}

const GgufValue* list_of_kinds(const GgufModel& gguf, const Json& period) {
  const auto found = gguf.keys.find(gguf.own_key(text_at(period, "list")));
  return found != gguf.keys.end() && found->second.count() ? &found->second : nullptr;
}

// Whether the window is switched off, so that every layer has full attention.
bool lacks_window(const GgufModel& gguf, const Json& period) {
  return period.contains("all_full_without") &&
         gguf.count(text_at(period, "all_full_without")) == 0;
}

uint64_t period_of(const GgufModel& gguf, const Json& period) {
  if (lacks_window(gguf, period)) return 1;
  const uint64_t given = gguf.count(text_at(period, "key"));
  return given != 0 ? given : period.at("usual").get<uint64_t>();
}

// Returns 0 if no period that the keys can give describes the layers.
uint64_t fitting_period(const Json& period, const std::vector<bool>& is_full) {
  const uint64_t usual = period.at("usual");
  const uint64_t first = std::find(is_full.begin(), is_full.end(), true) - is_full.begin() + 1;
  for (const uint64_t each : {usual, period.contains("key") ? first : usual})
    if (every_so_many(each, is_full.size()) == is_full) return each;
  return 0;
}

std::vector<bool> in_new_order(const std::vector<bool>& flags, const LayerOrder& order) {
  std::vector<bool> reordered;
  for (const uint64_t source : order.sources) reordered.push_back(flags.at(source));
  return reordered;
}

// A list may leave out the MTP heads.
void follow_lists(GgufModel& gguf, const LayerOrder& order) {
  const uint64_t old_count = gguf.count("block_count"), old_layers = gguf.layers();
  for (auto& [key, value] : gguf.keys) {
    if (!may_be_by_block(gguf, key, value) ||
        (value.count() != old_count && value.count() != old_layers))
      continue;
    const Json old = value.json();
    std::vector<uint64_t> sources = order.sources;
    for (uint64_t head = 0; head < order.trailing && old.size() == old_count; ++head)
      sources.push_back(order.old_count + head);
    Json entries = Json::array();
    for (const uint64_t source : sources) {
      if (source >= old.size())
        fail("{} has a value for each block, but none for block {}", key, source);
      entries.push_back(old[source]);
    }
    value = GgufValue(value.type(), entries);
  }
}

void follow_dense_blocks(GgufModel& gguf, const LayerOrder& order, Diagnostics& diagnostics) {
  constexpr std::string_view kKey = "leading_dense_block_count";
  const auto is_dense = [dense = gguf.count(kKey)](uint64_t source) { return source < dense; };
  if (gguf.count(kKey) == 0) return;
  if (!std::ranges::is_partitioned(order.sources, is_dense))
    diagnostics.report(code::kBrokenResult,
                       "llama.cpp needs the dense layers before those with experts");
  gguf.set_count(kKey, std::ranges::count_if(order.sources, is_dense));
}

// Reports the keys from which llama.cpp works out something of a layer by its number.
void check_numbered_keys(const GgufModel& gguf, const LayerOrder& order, Diagnostics& diagnostics) {
  if (order.sources.size() == order.old_count &&
      std::ranges::adjacent_find(order.sources, std::greater_equal()) == order.sources.end())
    return;
  for (const char* key :
       {"interleave_moe_layer_step", "moe_every_n_layers", "rescale_every_n_layers"})
    if (const uint64_t each = gguf.count(key);
        in_new_order(every_so_many(each, order.old_count), order) !=
        every_so_many(each, order.sources.size()))
      diagnostics.report(code::kBrokenResult,
                         "{} cannot describe this order; drop or repeat whole groups of {}",
                         gguf.own_key(key), each);
  for (const char* key : {"attention.shared_kv_layers", "embedding_length_per_layer_input",
                          "attention.kv_source_map", "attention.kv_source_layers",
                          "attention.indexer.source_layers", "attn_res.block_size", "ple.layers"})
    if (const auto found = gguf.keys.find(gguf.own_key(key));
        found != gguf.keys.end() && found->second.count().value_or(gguf.count(key)) > 0)
      diagnostics.report(code::kBrokenResult,
                         "{} ties the layers to their numbers, and graftfs cannot make it follow",
                         found->first);
  const Json* period = find_period(gguf);
  const uint64_t depth = period != nullptr ? period->value("differs_at", uint64_t{0}) : 0;
  if ((order.old_count == depth) != (order.sources.size() == depth))
    diagnostics.report(code::kBrokenResult,
                       "llama.cpp computes the attention of {} otherwise if it has {} layers",
                       gguf.architecture(), depth);
}

void rescale_queries(Tensors& tensors, double factor) {
  for (auto& [name, tensor] : tensors)
    if (name.ends_with(".attn_q_norm.weight"))
      tensor = scale_tensor(tensor, static_cast<float>(factor));
}

// Maps each block that is new, or is replaced whole, to the block that it comes from.
std::map<uint64_t, uint64_t> block_origins(const Checkpoint& model, const Checkpoint& source,
                                           const std::vector<Renaming>& moves) {
  std::map<std::pair<uint64_t, uint64_t>, uint64_t> moved;
  for (const Renaming& move : moves)
    if (const auto from = block_of(move.from), to = block_of(move.to); from && to)
      ++moved[{to->number, from->number}];
  const auto own = block_sizes(model.tensors), given = block_sizes(source.tensors);
  std::map<uint64_t, uint64_t> origins;
  for (const auto& [blocks, count] : moved)
    if (blocks.first < kMaxGgufLayers &&
        (!own.contains(blocks.first) || count == given.at(blocks.second)))
      origins.insert(blocks);
  return origins;
}

// Returns null if the model has no value of `key` for that block.
Json value_for_block(const GgufModel& gguf, const std::string& key, GgufType type, uint64_t block) {
  const Json* period = find_period(gguf);
  if (period != nullptr && key == gguf.own_key(text_at(*period, "list"))) {
    const bool flag = !has_full_attention(gguf, block);
    return type == GgufType::Bool ? Json(flag) : Json(flag ? 1 : 0);
  }
  const auto found = gguf.keys.find(key);
  if (found == gguf.keys.end() || found->second.count().value_or(UINT64_MAX) <= block)
    return nullptr;
  const Json value = found->second.json();
  return value.is_array() ? value[block] : value;
}

}  // namespace

const Json* find_period(const GgufModel& gguf) {
  if (const Json* period = find_path(gguf.family(), "period")) return period;
  const Json& others = gguf_table().at("+others").at("periods");
  const auto found = others.find(gguf.architecture());
  return found != others.end() ? &*found : nullptr;
}

std::vector<bool> every_so_many(uint64_t period, uint64_t layers) {
  std::vector<bool> is_full(layers);
  for (uint64_t layer = period; period > 0 && layer <= layers; layer += period)
    is_full[layer - 1] = true;
  return is_full;
}

std::vector<bool> full_layers(const GgufModel& gguf, const Json& period, uint64_t layers) {
  const GgufValue* list = list_of_kinds(gguf, period);
  if (list == nullptr || lacks_window(gguf, period))
    return every_so_many(period_of(gguf, period), layers);
  std::vector<bool> is_full;
  for (const Json& flag : list->json())
    is_full.push_back(flag == (flag.is_boolean() ? Json(false) : Json(0)));
  is_full.resize(layers, true);
  return is_full;
}

void set_full_layers(GgufModel& gguf, const Json& period, const std::vector<bool>& is_full,
                     Diagnostics& diagnostics) {
  if (lacks_window(gguf, period) && is_full == every_so_many(1, is_full.size())) return;
  const std::string key = text_at(period, "key"), list = text_at(period, "list");
  const bool has_list = list_of_kinds(gguf, period) != nullptr;
  const uint64_t each = fitting_period(period, is_full), usual = period.at("usual");
  if (each == 0 && !has_list)
    diagnostics.report(code::kBrokenResult,
                       "llama.cpp gives {} to the last of every so many layers, and "
                       "these are in another order{}; drop or repeat whole groups of {}",
                       period.value("what", "full attention"),
                       list.empty() ? "" : ", which only builds newer than b9222 can follow",
                       usual);
  if (each != 0 && !(has_list && key == list)) {
    if (each == 1 && period.contains("all_full_without"))
      gguf.keys.erase(gguf.own_key(text_at(period, "all_full_without")));
    else if (each != usual || gguf.count(key) != 0)
      gguf.set_count(key, each);
  }
  if (list.empty() || full_layers(gguf, period, is_full.size()) == is_full) return;
  Json flags = Json::array();
  for (uint64_t block = 0; block < gguf.count("block_count"); ++block)
    flags.push_back(block < is_full.size() && !is_full[block]);
  gguf.keys.insert_or_assign(gguf.own_key(list), GgufValue(GgufType::Bool, flags));
}

void check_full_layers(const GgufModel& gguf, Diagnostics& diagnostics) {
  const Json* period = find_period(gguf);
  const uint64_t layers = gguf.layers();
  if (period == nullptr || period->contains("reads_list") || layers > kMaxGgufLayers) return;
  const std::string list = gguf.own_key(text_at(*period, "list"));
  const std::vector<bool> is_full = full_layers(gguf, *period, layers);
  if (const uint64_t each = period_of(gguf, *period); is_full != every_so_many(each, layers))
    diagnostics.report(code::kLoaderMisreads,
                       "llama.cpp b9222 does not read the list {}, and gives full attention to the "
                       "last of every {} layers; this model needs a newer build",
                       list, each);
  if (const uint64_t usual = period->at("usual");
      period->contains("fixed_in_ollama") && is_full != every_so_many(usual, layers))
    diagnostics.report(code::kLoaderMisreads,
                       "Ollama 0.24 gives full attention to the last of every {0} layers, whatever "
                       "the keys say; for Ollama, drop or repeat whole groups of {0}",
                       usual);
}

uint64_t count_for_block(const GgufModel& gguf, uint64_t block, std::string_view key) {
  const auto found = gguf.keys.find(gguf.own_key(key));
  if (found == gguf.keys.end() || found->second.count() <= block ||
      found->second.count() > kMaxGgufLayers)
    return gguf.count(key);
  const Json value = found->second.json()[block];
  return value.is_number_integer() && value > 0 ? value.get<uint64_t>() : 0;
}

bool has_full_attention(const GgufModel& gguf, uint64_t block) {
  const Json* period = find_period(gguf);
  return period == nullptr || block >= std::min(gguf.layers(), kMaxGgufLayers) ||
         full_layers(gguf, *period, block + 1).back();
}

uint64_t first_sharing_block(const GgufModel& gguf) {
  return gguf.layers() - std::min(gguf.layers(), gguf.count("attention.shared_kv_layers"));
}

std::vector<std::string_view> weights_done_without(const GgufModel& gguf, uint64_t block) {
  if (block >= first_sharing_block(gguf) && block < gguf.layers())
    return {"attn_k.weight", "attn_k_norm.weight", "attn_v.weight"};
  if (gguf.family().contains("keys_may_be_values") && has_full_attention(gguf, block))
    return {"attn_v.weight"};
  return {};
}

std::optional<std::string> depth_fault(const GgufModel& gguf) {
  const Json& family = gguf.family();
  const uint64_t count = gguf.count("block_count");
  // llama.cpp takes DeepSeek at these depths for its Lite model.
  if (std::ranges::count(value_at(family, "depths_without_query_rank"), Json(count)) > 0 &&
      gguf.count("attention.q_lora_rank") > 0)
    return fmt::format(
        "llama.cpp cannot load this model with {} layers, where it expects no q_lora_rank", count);
  if (count > kMaxGgufLayers) return std::nullopt;
  std::vector<bool> is_full;
  if (const Json* period = find_path(family, "period");
      period != nullptr && period->contains("list") && !lacks_window(gguf, *period))
    is_full = full_layers(gguf, *period, gguf.layers());
  // Without a period, the layers of the other kind have no heads for keys and values.
  for (uint64_t block = 0; family.contains("kinds") && block < count; ++block)
    is_full.push_back(count_for_block(gguf, block, "attention.head_count_kv") > 0);
  const auto full = std::count(is_full.begin(), is_full.end(), true);
  if (is_full.empty() || (full > 0 && full < std::ssize(is_full))) return std::nullopt;
  return fmt::format("llama.cpp stops on this model, since {} of its layers have full attention",
                     full > 0 ? "all" : "none");
}

double assumed_query_scalar(const GgufModel& gguf) {
  constexpr uint64_t kLayersOf27b = 62;
  const uint64_t share =
      gguf.count("embedding_length") / std::max<uint64_t>(1, gguf.count("attention.head_count"));
  const uint64_t head = gguf.count("attention.key_length");
  const bool is_27b = gguf.count("block_count") == kLayersOf27b &&
                      gguf.family().contains("scales_queries_by_depth");
  return static_cast<double>(is_27b || head == 0 ? share : head);
}

void reorder_block_keys(Checkpoint& model, const LayerOrder& order, Diagnostics& diagnostics) {
  GgufModel& gguf = gguf_of(model);
  const double old_scalar = assumed_query_scalar(gguf);
  const Json* period = find_period(gguf);
  std::vector<bool> is_full;
  if (period != nullptr) is_full = in_new_order(full_layers(gguf, *period, order.old_count), order);
  check_numbered_keys(gguf, order, diagnostics);
  follow_lists(gguf, order);
  gguf.set_count("block_count", order.sources.size() + order.trailing);
  follow_dense_blocks(gguf, order, diagnostics);
  if (period != nullptr) set_full_layers(gguf, *period, is_full, diagnostics);
  if (old_scalar != assumed_query_scalar(gguf))
    rescale_queries(model.tensors, std::sqrt(assumed_query_scalar(gguf) / old_scalar));
}

void carry_block_keys(Checkpoint& model, const Checkpoint& source,
                      const std::vector<Renaming>& moves, Diagnostics& diagnostics) {
  const std::map<uint64_t, uint64_t> origins = block_origins(model, source, moves);
  if (origins.empty()) return;
  GgufModel& gguf = gguf_of(model);
  const auto blocks = block_sizes(model.tensors);
  for (auto& [key, value] : gguf.keys) {
    // An earlier step may have added blocks past a gap, and so past the count.
    const bool has_all = value.count() == gguf.count("block_count") ||
                         (!blocks.empty() && value.count() == blocks.rbegin()->first + 1);
    if (!may_be_by_block(gguf, key, value) || (!has_all && value.count() != gguf.layers()))
      continue;
    Json entries = value.json();
    for (const auto& [block, origin] : origins) {
      if (!has_all && block >= entries.size()) break;
      while (entries.size() <= block) entries.push_back(Json(entries.back()));
      if (Json entry = value_for_block(gguf_of(source), key, value.type(), origin);
          !entry.is_null())
        entries[block] = std::move(entry);
      else if (!blocks.contains(block))
        diagnostics.report(code::kBrokenResult,
                           "{} has a value for each block, but there is none for the new block {}",
                           key, block);
    }
    value = GgufValue(value.type(), entries);
  }
}

void update_block_count(const TensorSnapshot& before, Checkpoint& model) {
  GgufModel& gguf = gguf_of(model);
  const auto blocks = block_sizes(model.tensors);
  const uint64_t count = blocks.size(), old_count = gguf.count("block_count");
  constexpr auto kNumber = &std::pair<const uint64_t, uint64_t>::first;
  if (count == 0 || blocks.rbegin()->first != count - 1 || count == old_count ||
      std::ranges::equal(blocks, block_sizes(before), {}, kNumber, kNumber))
    return;
  if (old_count == 0 || old_count > kMaxGgufTensors) return;
  const uint64_t old_layers = gguf.layers();
  uint64_t layers = std::min(count, old_layers);
  while (old_layers == old_count && layers < count && !is_mtp_block(model.tensors, layers))
    ++layers;
  LayerOrder order{.old_count = std::max(layers, old_layers), .trailing = count - layers};
  for (uint64_t layer = 0; layer < layers; ++layer) order.sources.push_back(layer);
  reorder_block_keys(model, order, gguf.unreported);
  if (count > layers)
    gguf.set_count(kMtpBlocksKey, count - layers);
  else
    gguf.keys.erase(gguf.own_key(kMtpBlocksKey));
}

}  // namespace graftfs
