// Finds a GGUF's matrices in transformers' form of the model, without converting it.

#include "overlay/dialect/gguf/block_keys.h"
#include "overlay/dialect/gguf/conversion.h"
#include "overlay/dialect/matrices.h"

namespace graftfs {
namespace {

// The model types of one architecture differ in their experts, or in a wrapper for images. The
// layout of the wrapper also knows the names without it.
std::string model_type_of(const GgufModel& gguf) {
  std::string found;
  for (const auto& [model_type, entry] : gguf_table().items()) {
    const Json& family = gguf_family(model_type);
    if (text_at(family, "architecture") != gguf.architecture()) continue;
    if (model_type.starts_with('~')) return entry.at("like").front();
    if (found.empty() || found == model_type + "_text" ||
        (gguf.count("expert_count") > 0 && family.at("u32").contains("expert_count") &&
         !gguf_family(found).at("u32").contains("expert_count")))
      found = model_type;
  }
  return found;
}

}  // namespace

Json config_by_keys(const Checkpoint& model) {
  const GgufModel& gguf = gguf_of(model);
  Json config{{"model_type", model_type_of(gguf)},
              {"num_hidden_layers", gguf.layers()},
              {"query_pre_attn_scalar", assumed_query_scalar(gguf)}};
  const uint64_t value_heads = gguf.count("ssm.time_step_rank"),
                 latent_key = gguf.count("attention.key_length_mla");
  for (const auto& [setting, count] : std::initializer_list<std::pair<const char*, uint64_t>>{
           {"hidden_size", gguf.count("embedding_length")},
           {"num_attention_heads", gguf.count("attention.head_count")},
           {"head_dim", gguf.count("attention.key_length")},
           {"linear_key_head_dim", gguf.count("ssm.state_size")},
           {"linear_num_key_heads", gguf.count("ssm.group_count")},
           {"linear_num_value_heads", value_heads},
           {"linear_value_head_dim",
            gguf.count("ssm.inner_size") / std::max<uint64_t>(value_heads, 1)},
           {"qk_nope_head_dim",
            latent_key - std::min(latent_key, gguf.count("rope.dimension_count"))},
           {"v_head_dim", gguf.count("attention.value_length_mla")}})
    if (count > 0) config[setting] = count;
  return config;
}

Tensor with_dealt_columns(const Tensor& matrix, const ModelLayout& layout, bool is_back) {
  const ModelSettings settings(layout.config(), gguf_family(layout.model_type()));
  const GgufModel no_keys;
  const TransformContext context{settings, no_keys};
  return is_back ? untransformed({{"", {kDealtColumns}}}, {matrix}, context)
                 : transformed(kDealtColumns, matrix, context);
}

}  // namespace graftfs
