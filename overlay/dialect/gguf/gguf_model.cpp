#include "overlay/dialect/gguf/gguf_model.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "codec/gguf.h"
#include "overlay/model/layout/family.h"
#include "overlay/tensor/arithmetic.h"

namespace graftfs {
namespace {

// These arrays are not indexed by block, even if their length happens to equal the block count.
bool is_never_by_block(std::string_view key) {
  return contains_any(key, {"rope.dimension_sections", "classifier."});
}

std::set<uint64_t> block_numbers(const auto& tensors) {
  std::set<uint64_t> numbers;
  for (const auto& entry : tensors)
    if (const auto block = block_of(entry.first)) numbers.insert(block->number);
  return numbers;
}

// `sources` has the old number of each block.
void follow_blocks(GgufModel& gguf, const std::vector<uint64_t>& sources) {
  const uint64_t old_count = gguf.count("block_count");
  for (auto& [key, value] : gguf.keys) {
    if (!key.starts_with(gguf.own_key("")) || value.count() != old_count || is_never_by_block(key))
      continue;
    const Json old = value.json();
    Json entries = Json::array();
    for (const uint64_t source : sources) {
      if (source >= old_count)
        fail("{} has a value for each block, but none for block {}", key, source);
      entries.push_back(old[source]);
    }
    value = GgufValue(value.type(), entries);
  }
  gguf.set_count("block_count", sources.size());
}

void follow_dense_blocks(GgufModel& gguf, const LayerOrder& order) {
  constexpr std::string_view kKey = "leading_dense_block_count";
  const auto is_dense = [dense = gguf.count(kKey)](uint64_t source) { return source < dense; };
  if (gguf.count(kKey) == 0) return;
  if (!std::ranges::is_partitioned(order.sources, is_dense))
    fail("llama.cpp needs the dense layers before those with experts");
  gguf.set_count(kKey, std::ranges::count_if(order.sources, is_dense));
}

void rescale_queries(Tensors& tensors, double factor) {
  for (auto& [name, tensor] : tensors)
    if (name.ends_with(".attn_q_norm.weight"))
      tensor = scale_tensor(tensor, static_cast<float>(factor));
}

}  // namespace

std::string GgufModel::architecture() const {
  const Json name = gguf_scalar(keys, kGgufArchitectureKey);
  return name.is_string() ? name.get<std::string>() : "";
}

const Json& GgufModel::family() const {
  const Json name = architecture();
  for (const auto& [model_type, entry] : gguf_table().items())
    if (value_at(entry, "architecture") == name) return gguf_family(model_type);
  return gguf_family({});
}

std::string GgufModel::own_key(std::string_view key) const {
  return fmt::format("{}.{}", architecture(), key);
}

uint64_t GgufModel::count(std::string_view key) const {
  const Json value = gguf_scalar(keys, own_key(key));
  return value.is_number_integer() && value > 0 ? value.get<uint64_t>() : 0;
}

void GgufModel::set_count(std::string_view key, uint64_t count) {
  keys.insert_or_assign(own_key(key), GgufValue(GgufType::U32, count));
}

Json GgufModel::summary() const {
  constexpr uint64_t kMostShown = 512;
  Json all = Json::object();
  // Adding to the object itself would search it each time.
  Json::object_t::Container& members = all.get_ref<Json::object_t&>();
  for (const auto& [key, value] : keys) {
    members.emplace_back(
        printable(key),
        value.count() <= kMostShown
            ? value.json()
            : Json(fmt::format("{} of {}, with the hash {:.16}", count_of(*value.count(), "value"),
                               gguf_type_name(value.type()),
                               to_hex(Hasher().update(bytes_of(*value.elements())).finish()))));
  }
  return all;
}

std::optional<NumberedName> block_of(std::string_view name) {
  return cut_at_number(name, [](std::string_view prefix) { return prefix == kBlockPrefix; });
}

bool is_mtp_block(const Tensors& tensors, uint64_t number) {
  return tensors.contains(fmt::format("{}.{}.nextn.eh_proj.weight", kBlockPrefix, number));
}

bool lacks_window(const GgufModel& gguf, const Json& period) {
  return period.contains("all_full_without") &&
         gguf.count(text_at(period, "all_full_without")) == 0;
}

uint64_t period_of(const GgufModel& gguf, const Json& period) {
  if (lacks_window(gguf, period)) return 1;
  const uint64_t given = gguf.count(period.value("key", ""));
  return given != 0 ? given : period.at("usual").get<uint64_t>();
}

std::vector<bool> every_so_many(uint64_t period, uint64_t layers) {
  std::vector<bool> is_full(layers);
  for (uint64_t layer = period; period > 0 && layer <= layers; layer += period)
    is_full[layer - 1] = true;
  return is_full;
}

void set_period(GgufModel& gguf, const Json& period, const std::vector<bool>& is_full) {
  const std::string key = period.at("key");
  const uint64_t usual = period.at("usual");
  const uint64_t first = std::find(is_full.begin(), is_full.end(), true) - is_full.begin() + 1;
  for (const uint64_t each : {usual, first}) {
    if (every_so_many(each, is_full.size()) != is_full) continue;
    if (each == 1 && period.contains("all_full_without"))
      gguf.keys.erase(gguf.own_key(period.value("all_full_without", "")));
    else if (each != usual || gguf.count(key) != 0)
      gguf.set_count(key, each);
    return;
  }
  fail(
      "llama.cpp gives full attention to the last of every so many layers, and these are in "
      "another order; drop or repeat whole groups of {}",
      usual);
}

double assumed_query_scalar(const GgufModel& gguf) {
  constexpr uint64_t kLayersOf27b = 62;
  const uint64_t share =
      gguf.count("embedding_length") / std::max<uint64_t>(1, gguf.count("attention.head_count"));
  const uint64_t head = gguf.count("attention.key_length");
  return static_cast<double>(gguf.count("block_count") == kLayersOf27b || head == 0 ? share : head);
}

void reorder_block_keys(Checkpoint& model, const LayerOrder& order) {
  GgufModel& gguf = gguf_of(model);
  const Json& family = gguf.family();
  const double old_scalar = assumed_query_scalar(gguf);
  std::vector<uint64_t> sources = order.sources;
  for (uint64_t i = 0; i < order.trailing; ++i) sources.push_back(order.old_count + i);
  follow_blocks(gguf, sources);
  follow_dense_blocks(gguf, order);
  if (const Json* period = find_path(family, "period")) {
    const std::vector<bool> was_full = every_so_many(period_of(gguf, *period), order.old_count);
    std::vector<bool> is_full;
    for (const uint64_t source : order.sources) is_full.push_back(was_full.at(source));
    set_period(gguf, *period, is_full);
  }
  if (family.contains("scales_queries_by_depth") && old_scalar != assumed_query_scalar(gguf))
    rescale_queries(model.tensors, std::sqrt(assumed_query_scalar(gguf) / old_scalar));
}

void update_block_count(const TensorSnapshot& before, Checkpoint& model) {
  GgufModel& gguf = gguf_of(model);
  const std::set<uint64_t> numbers = block_numbers(model.tensors);
  const uint64_t count = numbers.size(), old_count = gguf.count("block_count");
  if (count == 0 || *numbers.rbegin() != count - 1 || count == old_count ||
      numbers == block_numbers(before))
    return;
  if (old_count == 0 || old_count > kMaxGgufTensors) return;
  const uint64_t old_heads = std::min(old_count, gguf.count(kMtpBlocksKey));
  uint64_t layers = std::min(count, old_count - old_heads);
  while (old_heads == 0 && layers < count && !is_mtp_block(model.tensors, layers)) ++layers;
  LayerOrder order{.old_count = std::max(layers, old_count - old_heads),
                   .trailing = count - layers};
  for (uint64_t layer = 0; layer < layers; ++layer) order.sources.push_back(layer);
  reorder_block_keys(model, order);
  if (count > layers)
    gguf.set_count(kMtpBlocksKey, count - layers);
  else
    gguf.keys.erase(gguf.own_key(kMtpBlocksKey));
}

}  // namespace graftfs
