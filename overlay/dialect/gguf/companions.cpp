#include "overlay/dialect/gguf/companions.h"

#include <algorithm>

#include "base/text.h"

namespace graftfs {
namespace {

constexpr std::string_view kHadamard = "prism.hadamard.";
constexpr std::string_view kFoldedKey = "prism.hadamard.weight_names",
                           kLookupKey = "prism.hadamard.inverse_weight_names",
                           kTiedKey = "prism.hadamard.tied_output",
                           kHadamardVersionKey = "prism.hadamard.version";
// These two run side by side, and say whether a weight may take activations of four bits.
constexpr std::string_view kExtraNamesKey = "general.tensor_extra.name",
                           kExtraFlagsKey = "general.tensor_extra.prec_a4";

using ListedNames = std::map<std::string, bool, std::less<>>;

void put_key(GgufModel& gguf, std::string_view key, GgufType type, const Json& value) {
  gguf.keys.insert_or_assign(std::string(key), GgufValue(type, value));
}

void erase_keys(GgufModel& gguf, std::string_view start) {
  std::erase_if(gguf.keys, [&](const auto& key) { return key.first.starts_with(start); });
}

Json array_of(const GgufModel& gguf, std::string_view key, GgufType type) {
  const auto found = gguf.keys.find(key);
  return found != gguf.keys.end() && found->second.count() && found->second.type() == type
             ? found->second.json()
             : Json::array();
}

ListedNames rotated_names(const GgufModel& gguf) {
  ListedNames names;
  for (const std::string_view key : {kFoldedKey, kLookupKey})
    for (const Json& name : array_of(gguf, key, GgufType::String))
      names.emplace(name.get<std::string>(), true);
  return names;
}

void set_rotated_names(GgufModel& gguf, const ListedNames& names) {
  if (names == rotated_names(gguf)) return;
  if (names.empty()) return erase_keys(gguf, kHadamard);
  Json folded = Json::array();
  for (const auto& entry : names)
    if (entry.first != kGgufEmbedding) folded.push_back(entry.first);
  put_key(gguf, kFoldedKey, GgufType::String, folded);
  gguf.keys.erase(std::string(kLookupKey));
  if (names.contains(kGgufEmbedding))
    put_key(gguf, kLookupKey, GgufType::String, Json::array({kGgufEmbedding}));
}

ListedNames extra_flags(const GgufModel& gguf) {
  const Json names = array_of(gguf, kExtraNamesKey, GgufType::String),
             flags = array_of(gguf, kExtraFlagsKey, GgufType::Bool);
  ListedNames listed;
  for (size_t i = 0; i < std::min(names.size(), flags.size()); ++i)
    listed.emplace(names[i].get<std::string>(), flags[i].get<bool>());
  return listed;
}

void set_extra_flags(GgufModel& gguf, const ListedNames& listed) {
  if (listed == extra_flags(gguf)) return;
  if (listed.empty()) return erase_keys(gguf, "general.tensor_extra.");
  Json names = Json::array(), flags = Json::array();
  for (const auto& [name, flag] : listed) {
    names.push_back(name);
    flags.push_back(flag);
  }
  put_key(gguf, kExtraNamesKey, GgufType::String, names);
  put_key(gguf, kExtraFlagsKey, GgufType::Bool, flags);
}

// Takes the moves' new names out of `own`, and returns those that `given` lists by their old ones.
ListedNames take_moved(ListedNames& own, const ListedNames& given,
                       const std::vector<Renaming>& moves) {
  ListedNames moved;
  for (const Renaming& move : moves) {
    own.erase(move.to);
    if (const auto found = given.find(move.from); found != given.end())
      moved.emplace(move.to, found->second);
  }
  return moved;
}

// Returns the keys that say how weights are rotated, without those that say which.
GgufKeys rotation_keys(const GgufModel& gguf) {
  GgufKeys keys;
  for (const auto& entry : gguf.keys)
    if (entry.first.starts_with(kHadamard) &&
        !is_one_of(entry.first, {kFoldedKey, kLookupKey, kTiedKey, kHadamardVersionKey}))
      keys.insert(entry);
  return keys;
}

void check_rotatable(std::string_view name, Diagnostics& diagnostics) {
  const auto block = block_of(name);
  if (!name.ends_with(".weight") ||
      !(block ? is_one_of(module_of(block->rest),
                          {".attn_q", ".attn_k", ".attn_v", ".attn_qkv", ".attn_gate",
                           ".attn_output", ".ffn_gate", ".ffn_up", ".ffn_down", ".ffn_gate_exps",
                           ".ffn_up_exps", ".ffn_down_exps", ".ffn_gate_up_exps", ".ffn_gate_shexp",
                           ".ffn_up_shexp", ".ffn_down_shexp", ".ssm_out"})
              : is_one_of(name, {kGgufEmbedding, kGgufHead})))
    diagnostics.report(code::kRotatedWeights,
                       "{} is stored with a Hadamard rotation, which llama.cpp cannot undo there",
                       name);
}

void carry_rotations(GgufModel& gguf, const GgufModel& source, const std::vector<Renaming>& moves,
                     Diagnostics& diagnostics) {
  const ListedNames given = rotated_names(source);
  ListedNames own = rotated_names(gguf), moved = take_moved(own, given, moves);
  for (const Renaming& move : moves)
    if (given.contains(move.from) && without_numbers(move.from) != without_numbers(move.to))
      check_rotatable(move.to, diagnostics);
  if (!moved.empty() && own.empty()) {
    GgufKeys keys = rotation_keys(source);
    erase_keys(gguf, kHadamard);
    gguf.keys.merge(keys);
    put_key(gguf, kHadamardVersionKey, GgufType::U32, 1);
  } else if (!moved.empty() && rotation_keys(gguf) != rotation_keys(source)) {
    diagnostics.report(code::kRotatedWeights,
                       "{} has another Hadamard rotation than the target's weights, and a file "
                       "holds only one",
                       moved.begin()->first);
  }
  own.merge(moved);
  set_rotated_names(gguf, own);
}

}  // namespace

bool has_router_factors(const Tensors& tensors, std::string_view weight) {
  const auto scale =
      tensors.find(fmt::format("{}.ffn_gate_inp.scale", parent_of(parent_of(weight))));
  return scale != tensors.end() && element_count(scale->second.shape()) > 1;
}

Names scale_endings(const Tensors& tensors, const std::string& weight) {
  Names endings;
  const Shape& shape = tensors.at(weight).shape();
  // Gemma 4's router has a factor for each expert under this name. NVFP4's scale is merged with it.
  if (weight.ends_with(".ffn_down_exps.weight") &&
      !is_one_of(dtype_name(tensors.at(weight).dtype()), {"NVFP4", "F8_E4M3"}) &&
      has_router_factors(tensors, weight))
    return endings;
  for (const char* ending : {".scale", ".input_scale", ".k_scale", ".v_scale"}) {
    const auto scale = tensors.find(std::string(module_of(weight)) + ending);
    // A tensor of another size, as beside Gemma 4's router, is a weight in its own right.
    if (scale != tensors.end() &&
        (element_count(scale->second.shape()) == 1 ||
         (shape.size() == 3 && element_count(scale->second.shape()) == shape[0])))
      endings.emplace_back(ending);
  }
  return endings;
}

Names rotated_tensors(const GgufModel& gguf) {
  Names names;
  for (const auto& entry : rotated_names(gguf)) names.push_back(entry.first);
  return names;
}

Names rival_names(std::string_view name) {
  static constexpr auto kFusions = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"attn_qkv_gate", "attn_qkv"},
      {"attn_qkv_gate", "attn_gate"},
      {"ssm_beta_alpha", "ssm_beta"},
      {"ssm_beta_alpha", "ssm_alpha"},
      {"ffn_gate_up_exps", "ffn_gate_exps"},
      {"ffn_gate_up_exps", "ffn_up_exps"},
      {"attn_qkv", "attn_q"},
      {"attn_qkv", "attn_k"},
      {"attn_qkv", "attn_v"},
  });
  const std::string_view module = parent_of(name), kind = leaf_of(module), ending = leaf_of(name);
  Names rivals;
  if (!block_of(name) || !is_one_of(ending, {"weight", "bias"})) return rivals;
  for (const auto& [whole, part] : kFusions)
    if (kind == whole || kind == part)
      rivals.push_back(
          fmt::format("{}.{}.{}", parent_of(module), kind == whole ? part : whole, ending));
  return rivals;
}

void carry_listed_names(GgufModel& gguf, const GgufModel& source,
                        const std::vector<Renaming>& moves, Diagnostics& diagnostics) {
  carry_rotations(gguf, source, moves, diagnostics);
  ListedNames own = extra_flags(gguf);
  own.merge(take_moved(own, extra_flags(source), moves));
  set_extra_flags(gguf, own);
}

void settle_listed_names(Checkpoint& model) {
  GgufModel& gguf = gguf_of(model);
  const auto present = [&](ListedNames names) {
    std::erase_if(names, [&](const auto& name) { return !model.tensors.contains(name.first); });
    return names;
  };
  set_extra_flags(gguf, present(extra_flags(gguf)));
  const ListedNames rotated = present(rotated_names(gguf));
  set_rotated_names(gguf, rotated);
  const bool is_tied = rotated.contains(kGgufEmbedding) && !model.tensors.contains(kGgufHead);
  if (is_tied == (gguf_scalar(gguf.keys, kTiedKey) == true)) return;
  put_key(gguf, kHadamardVersionKey, GgufType::U32, is_tied ? 2 : 1);
  gguf.keys.erase(std::string(kTiedKey));
  if (is_tied) put_key(gguf, kTiedKey, GgufType::Bool, true);
}

void write_rotations(Checkpoint& model, const Rotations& rotations, const Names& rotated,
                     Diagnostics& diagnostics) {
  if (rotated.empty()) return;
  GgufModel& gguf = gguf_of(model);
  if (!gguf.family().contains("takes_rotations"))
    diagnostics.report(code::kRotatedWeights, "llama.cpp's {} takes no Hadamard rotation",
                       gguf.architecture());
  ListedNames names;
  bool groups_values = false;
  for (const std::string& name : rotated) {
    check_rotatable(name, diagnostics);
    const uint64_t width = model.tensors.at(name).shape().back();
    if (width % rotations.block_size != 0 ||
        (!rotations.signs.empty() && !rotations.signs.contains(width)))
      diagnostics.report(code::kRotatedWeights, "{} has no Hadamard rotation for rows of {}",
                         kRotationsFile, width);
    groups_values |= contains(name, ".ssm_out.");
    names.emplace(name, true);
  }
  const auto put = [&](const char* key, GgufType type, const Json& value) {
    put_key(gguf, std::string(kHadamard) + key, type, value);
  };
  put("version", GgufType::U32, 1);
  put("block_size", GgufType::U32, rotations.block_size);
  put("transform", GgufType::String, "normalized-sylvester-walsh-hadamard");
  put("axis", GgufType::String, "input-last-dimension");
  put("sign_mode", GgufType::String, rotations.signs.empty() ? "identity" : "explicit");
  if (!rotations.signs.empty()) {
    Json widths = Json::array(), values = Json::array();
    for (const auto& [width, signs] : rotations.signs) {
      widths.push_back(width);
      values.insert(values.end(), signs.begin(), signs.end());
    }
    put("sign_widths", GgufType::I32, widths);
    put("sign_values", GgufType::I32, values);
  }
  if (groups_values && gguf.count("ssm.group_count") != gguf.count("ssm.time_step_rank"))
    put("gdn_v_grouped", GgufType::Bool, true);
  set_rotated_names(gguf, names);
  settle_listed_names(model);
  diagnostics.report(code::kLoaderMisreads,
                     "llama.cpp b9222 and Ollama 0.24 ignore the Hadamard rotation of these "
                     "weights, and answer wrongly; this model needs a newer llama.cpp");
}

}  // namespace graftfs
