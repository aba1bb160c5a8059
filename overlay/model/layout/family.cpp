#include "overlay/model/layout/family.h"

#include <architecture_table.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace graftfs {
namespace {

// The table's keys, in the order of their enums.
constexpr std::string_view kMarkKeys =
    "norm input_embedding output_head other_head task_head embedding projection router tower mtp "
    "linear bare transposed known_linear stacked_experts shared converted permuted loses_scales "
    "read_at_start sees_images plain_in_servers latent_up narrow sglang_decoder mlx_plain "
    "mlx_eight_bits mlx_shifted by_layer by_layer_columns first_layer_only by_expert "
    "by_expert_and_more by_expert_columns expert_blocks expert_numbers in_mtp in_vision in_audio "
    "in_encoder buffer spare before_layers token_rows token_columns mergekit_projector "
    "mergekit_vision "
    "mergekit_encoder mergekit_shared";
constexpr std::string_view kTraitKeys =
    "tied_by_default tie_scales_output counts_otherwise periods_have_offsets "
    "numbers_hybrids needs_no_attention one_expert_is_dense stacks_experts stores_more_experts "
    "reads_only_stacks "
    "experts_stay_plain "
    "interleaves_experts transformers_mixes_dtypes "
    "mlx_needs_stacks mlx_keeps_latent mlx_reads_packed mlx_reads_period "
    "sglang_skips_mxfp4 "
    "sglang_quantizes_mtp";
constexpr std::string_view kSettingKeys =
    "layers encoder_layers decoder_layers tower_layers mtp_layers experts chosen_experts "
    "expert_groups chosen_groups hidden_size latent_head_size vocabulary_size special_tokens "
    "tie_flag encoder_decoder dtype";
static_assert(std::ranges::count(kMarkKeys, ' ') == static_cast<int>(Mark::MergekitShared));
static_assert(std::ranges::count(kTraitKeys, ' ') == static_cast<int>(Trait::SglangQuantizesMtp));
static_assert(std::ranges::count(kSettingKeys, ' ') == static_cast<int>(Setting::Dtype));

template <typename Enum>
std::optional<Enum> enum_named(std::string_view keys, std::string_view key) {
  const std::vector<std::string_view> names = split_at(keys, " ");
  const auto found = std::ranges::find(names, key);
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

// Returns the text of each member of a JSON object whose keys have no escapes. Parsing the whole
// derived table would slow every start.
std::map<std::string_view, std::string_view> members_of(std::string_view text) {
  std::map<std::string_view, std::string_view> members;
  std::string_view key;
  for (size_t at = 0, depth = 0, start = 0; at < text.size(); ++at) {
    if (text[at] == '"') {
      const size_t first = ++at;
      while (text[at] != '"') at += text[at] == '\\' ? 2 : 1;
      if (depth == 1) key = text.substr(first, at - first);
    } else if (text[at] == '{' && ++depth == 2) {
      start = at;
    } else if (text[at] == '}' && --depth == 1) {
      members.emplace(key, text.substr(start, at + 1 - start));
    }
  }
  return members;
}

const Json& written_table() {
  static const Json table = Json::parse(kWrittenArchitectures);
  return table;
}

// Lists of patterns, keys and fused modules are extended. Any other value is replaced.
void add_facts(Json& facts, const Json& more, bool lists_grow = false) {
  for (const auto& [key, value] : more.items()) {
    if (value.is_null()) continue;
    Json& known = facts[key];
    if (value.is_object() && known.is_object())
      add_facts(known, value, key == "fused" || key == "keys");
    else if (known.is_array() && (lists_grow || enum_named<Mark>(kMarkKeys, key)))
      known.insert(known.begin(), value.begin(), value.end());
    else
      known = value;
  }
}

std::vector<NameRule> name_rules(const Json& given) {
  std::vector<NameRule> rules;
  for (const auto& [from, to] : given.items()) {
    rules.push_back({Pattern(from), {}});
    // Iterating over a string visits the string.
    for (const Json& text : to) rules.back().to.emplace_back(text.get<std::string>());
  }
  return rules;
}

void patch_with(Json& facts, const Json& table, std::string_view key) {
  const Json& entry = table.at(key);
  for (const Json& base : entry.value("like", Json::array()))
    patch_with(facts, table, base.get<std::string>());
  facts.merge_patch(entry);
}

// Makes the value for a key once. The mutex guards the map, which the table bounds, and a value
// never changes once it is in it.
template <typename Value>
const Value& made_once(const std::string& key, const auto& facts_of) {
  static std::mutex mutex;
  static std::map<std::string, const Value> made;
  const std::lock_guard lock(mutex);
  const auto found = made.find(key);
  return (found != made.end() ? found : made.try_emplace(key, facts_of()).first)->second;
}

}  // namespace

Family::Family(const Json& facts) try {
  for (const auto& [key, value] : facts.items()) read_fact(key, value);
} catch (const Json::exception& error) {
  fail("the architecture table has a value of the wrong kind: {}", error.what());
}

void Family::read_fact(const std::string& key, const Json& value) {
  const auto read = [&](std::string_view name, auto& field) {
    if (key == name) value.get_to(field);
    return key == name;
  };
  if (const auto mark = enum_named<Mark>(kMarkKeys, key)) {
    value.get_to(marks_[*mark].texts);
  } else if (const auto trait = enum_named<Trait>(kTraitKeys, key)) {
    if (value.get<bool>()) traits.insert(*trait);
  } else if (key == "renames" || key == "mlx_renames") {
    (key == "renames" ? renames : mlx_renames) = name_rules(value);
  } else if (key == "keys") {
    for (const auto& [name, list] : value.items()) {
      const auto setting = enum_named<Setting>(kSettingKeys, name);
      if (!setting) fail("the architecture table has no setting '{}'", name);
      list.get_to(keys[*setting]);
    }
  } else if (key == "stacks") {
    for (const auto& [count, list] : value.items()) stacks.emplace_back(count, list.get<Names>());
  } else if (key == "fused") {
    for (const auto& [whole, leaves] : value.items())
      for (const Json& leaf : leaves) fused_into.emplace(leaf.get<std::string>(), whole);
  } else if (!(read("like", like) || read("prefix", prefix) ||
               read("other_prefixes", other_prefixes) || read("ties", ties) ||
               read("older_endings", older_endings) || read("wrappers", wrappers) ||
               read("routers", routers) || read("expert_parts", expert_parts) ||
               read("mlx_parts", mlx_parts) || read("projection_synonyms", projection_synonyms) ||
               read("converts_into", converts_into) || read("implied_lists", implied_lists) ||
               read("depends_on_depth", depends_on_depth) ||
               read("last_layer_type", last_layer_type) || read("output_scale", output_scale) ||
               read("sglang_mtp_layer", sglang_mtp_layer) ||
               read("trained_settings", trained_settings))) {
    fail("the architecture table has no key '{}'", key);
  }
}

const std::vector<Pattern>& Family::patterns(Mark mark) const {
  static const Patterns none{};
  const auto found = marks_.find(mark);
  if (found == marks_.end()) return none.compiled;
  const Patterns& own = found->second;
  std::call_once(own.once,
                 [&] { own.compiled = std::vector<Pattern>(own.texts.begin(), own.texts.end()); });
  return own.compiled;
}

bool Family::marks(std::string_view name, Mark mark) const {
  return std::ranges::any_of(patterns(mark),
                             [&](const Pattern& pattern) { return pattern.matches(name); });
}

const std::map<std::string_view, std::string_view>& table_entries() {
  static const auto entries = [] {
    auto members = members_of(kDerivedArchitectures);
    for (const auto& entry : written_table().get_ref<const Json::object_t&>())
      if (entry.first != "*") members.try_emplace(entry.first);
    return members;
  }();
  return entries;
}

bool is_known_family(std::string_view model_type) {
  const auto found = table_entries().find(model_type);
  return found != table_entries().end() && !found->second.empty();
}

const Family& find_family(std::string_view model_type, std::string_view model_class) {
  if (!table_entries().contains(model_type)) model_type = {};
  if (!is_known_family(model_type) || !is_known_family(model_class)) model_class = {};
  return made_once<Family>(fmt::format("{} {}", model_type, model_class), [&] {
    Json derived = Json::object(), facts = written_table().at("*");
    for (const std::string_view key : {model_type, model_class})
      if (is_known_family(key)) derived.update(Json::parse(table_entries().at(key)));
    add_facts(facts, derived);
    add_facts(facts, written_table().value(model_type, Json()));
    return facts;
  });
}

Json inventory_entry(std::string_view name) {
  static const auto entries = members_of(kInventories);
  const auto found = entries.find(name);
  return found != entries.end() ? Json::parse(found->second) : Json::object();
}

const Json& gguf_table() {
  static const Json table = Json::parse(kGgufArchitectures);
  return table;
}

void check_gguf_entry(const Json& entry) {
  static const std::vector<std::string_view> keys = split_at(
      "like architecture older_architecture variants defaults derived assumes moot_at_one advice "
      "u32 i32 f32 bool string by_layer unread rope period kinds periods window_from tensors layer "
      "mtp biases head final_norm optional doubled tokenizer shown_tokens suppresses_tokens "
      "scales_yarn is_encoder takes_rotations ignores_window keeps_mxfp4 mtp_is_a_layer "
      "norms_span_heads keys_may_be_values full_layers_differ_in scales_queries_by_depth "
      "depths_without_query_rank",
      " ");
  for (const auto& [key, value] : entry.items()) {
    if (std::ranges::count(keys, key) == 0)
      fail("the architecture table has no key '{}' for GGUF", key);
    if (key == "rope") std::ranges::for_each(value, check_gguf_entry);
  }
}

Json merged_entry(const Json& table, std::string_view key) {
  Json facts = Json::object();
  patch_with(facts, table, "*");
  patch_with(facts, table, key);
  return facts;
}

std::vector<std::string> gguf_model_types() {
  std::vector<std::string> types;
  for (const auto& entry : gguf_table().items())
    if (entry.key().find_first_of("*+~") != 0) types.push_back(entry.key());
  std::ranges::sort(types);
  return types;
}

const Json& gguf_family(std::string_view model_type) {
  // Entries that start with * or + are only fragments that other entries include.
  if (!gguf_table().contains(model_type) || model_type.find_first_of("*+") == 0) model_type = {};
  return made_once<Json>(std::string(model_type), [&] {
    Json facts = model_type.empty() ? Json::object() : merged_entry(gguf_table(), model_type);
    check_gguf_entry(facts);
    return facts;
  });
}

}  // namespace graftfs
