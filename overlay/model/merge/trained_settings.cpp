#include "overlay/model/merge/trained_settings.h"

#include <re2/re2.h>

#include <algorithm>

#include "base/text.h"

namespace graftfs {
namespace {

// Every setting is compared, except those that are known to leave the answers alone.
bool is_harmless_key(const std::string& key, const ModelLayout& layout) {
  static const RE2 form(
      R"(_.*|architectures|auto_map|model_type|label2id|.*(version|_implementation|dtype))"
      R"(|(quantization|compression|transformers\.js|generation)(_config)?|task_specific_params)"
      // Training.
      R"(|.*(drop|init|_loss|loss_|jitter|checkpoint|unsloth|freeze|tune_|_lr).*|pretraining_tp)"
      R"(|mask_(time|feature)_.*)"
      // What a forward pass returns, and how it is run.
      R"(|output_(attentions|hidden_states|past|router_logits|scores)|return_dict.*|torchscript)"
      R"(|use_(cache|bfloat16|flash_?att.*|.*_kernels?)|chunk_size_feed_forward|[etp]p_size)"
      R"(|keys_to_ignore.*|base_model_.*_plan)"
      // Limits of length, and defaults for generation.
      R"(|max_(position_embeddings|window_layers|seq.*)|n_(positions|ctx)|seq_length|.*(min|max)_length)"
      R"(|do_sample|temperature|top_p|num_beam.*|.*_penalty|early_stopping|.*ngram_size|.*suppress_tokens)"
      // Tokens are compared one by one.
      R"(|.*_token_(ids?|index)|.*vocab_size)");
  constexpr Setting kCheckedByTensors[] = {Setting::Layers,        Setting::EncoderLayers,
                                           Setting::DecoderLayers, Setting::TowerLayers,
                                           Setting::MtpLayers,     Setting::TieFlag};
  return RE2::FullMatch(key, form) || std::ranges::any_of(kCheckedByTensors, [&](Setting setting) {
           return std::ranges::count(layout.keys(setting), key) > 0;
         });
}

// Most texts are names and paths, and a null mostly asks for the default.
bool is_telling_value(const std::string& path, const Json& value) {
  static const RE2 choice(
      R"((^|[._])(act|activation|type|func|function|method|style|id2label)($|[._]))");
  static const RE2 may_be_off("sliding_window$|softcapping$|clip_qkv$|attention_chunk_size$");
  if (value.is_null()) return RE2::PartialMatch(path, may_be_off);
  return !value.is_string() || RE2::PartialMatch(path, choice);
}

std::string usual_spelling(std::string path, const ModelLayout& layout) {
  static const std::pair<RE2, const char*> rope_spellings[] = {
      {R"((^|\.)rope_(?:scaling|parameters)\.(?:full_attention\.)?)", R"(\1rope.)"},
      {R"(rope\.type$)", "rope.rope_type"},
      {"^(?:rope_theta|rotary_emb_base)$", "rope.rope_theta"},
      {"^(?:partial_rotary_factor|rotary_pct)$", "rope.partial_rotary_factor"},
      {"^original_max_position_embeddings$", R"(rope.\0)"},
      {"^rope_local_base_freq$", "rope.sliding_attention.rope_theta"}};
  const auto respell = [&](const Names& synonyms) {
    if (std::ranges::count(synonyms, path) > 0) path = synonyms.front();
  };
  std::ranges::for_each(layout.family().trained_settings, respell);
  respell(layout.keys(Setting::ChosenExperts));
  for (const auto& [from, to] : rope_spellings) RE2::Replace(&path, from, to);
  return path;
}

Json usual_value(const Json& value) {
  constexpr std::pair<const char*, const char*> kSynonyms[] = {{"swish", "silu"},
                                                               {"gelu_new", "gelu_pytorch_tanh"},
                                                               {"mrope", "default"},
                                                               {"su", "longrope"}};
  for (const auto& [other, usual] : kSynonyms)
    if (value == other) return usual;
  return value;
}

// A config's settings, by their usual spelling.
class TrainedSettings {
 public:
  struct Stated {
    std::string key;  // Empty for a default.
    Json value;
  };

  explicit TrainedSettings(const ModelLayout& layout) : layout_(layout) {
    if (layout.config().empty()) return;
    // The table for llama.cpp has transformers' defaults, for the families that it knows.
    add_all(value_at(gguf_family(layout.model_type()), "defaults"), "");
    all["rope.rope_type"].value = "default";
    for (auto& [name, stated] : all) stated.key.clear();
    for (const std::string& section : sections_) add_all(section_at(layout.config(), section), "");
    if (const Json* uses = find_setting(layout.config(), "use_sliding_window");
        uses != nullptr && *uses == false)
      all.erase("sliding_window");
  }

  std::map<std::string, Stated> all;

 private:
  void add_all(const Json& object, const std::string& prefix) {
    if (!object.is_object()) return;
    for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
      const std::string path = prefix + key;
      if (is_harmless_key(key, layout_) || std::ranges::count(sections_, path) > 0) continue;
      if (value.is_object())
        add_all(value, path + ".");
      else if (is_telling_value(path, value))
        add(path, value);
    }
  }

  // Of two spellings in one config, a nested one wins, and then the usual one.
  void add(const std::string& path, const Json& value) {
    const std::string name = usual_spelling(path, layout_);
    Stated& known = all[name];
    if (known.key.empty() || known.key == path || contains(path, ".") || path == name)
      known = {path, value};
  }

  const ModelLayout& layout_;
  const Names sections_ = language_sections(layout_.config());
};

}  // namespace

std::vector<SettingDifference> differing_settings(const ModelLayout& own,
                                                  const ModelLayout& other) {
  std::vector<SettingDifference> differences;
  const TrainedSettings ours(own), theirs(other);
  for (const auto& [name, stated] : ours.all) {
    const auto found = theirs.all.find(name);
    if (found == theirs.all.end()) continue;
    const auto& [key, value] = found->second;
    // Lists of different lengths come from different layer counts, which slices deal with.
    if (stated.value.is_array() && value.is_array() && stated.value.size() != value.size())
      continue;
    if (!same_json(usual_value(stated.value), usual_value(value)))
      differences.push_back({!stated.key.empty() ? stated.key
                             : !key.empty()      ? key
                                                 : name,
                             stated.value, value});
  }
  return differences;
}

}  // namespace graftfs
