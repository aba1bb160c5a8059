#include "overlay/model/layout/diffusion_modules.h"

#include <algorithm>
#include <functional>

#include "base/text.h"

namespace graftfs {
namespace {

// A module, or a block of modules, under both namings.
struct NameLink {
  std::string original;
  std::string diffusers;  // Several, between spaces, if Diffusers cuts the rows apart.
  bool swaps_halves = false;
};

using NameLinks = std::vector<NameLink>;

// Whether the model has a module of this path, or modules under it.
using HasModule = std::function<bool(const std::string& path)>;

void link_block(NameLinks& links, const std::string& original, const std::string& diffusers,
                const NameLinks& inner) {
  for (const NameLink& link : inner) {
    std::string parts;
    for (const std::string_view part : split_at(link.diffusers, " "))
      parts += fmt::format("{}{}.{}", parts.empty() ? "" : " ", diffusers, part);
    links.push_back({fmt::format("{}.{}", original, link.original), std::move(parts)});
  }
}

std::string numbered_block(std::string_view stack, size_t number) {
  return fmt::format("{}.{}", stack, number);
}

void link_stack(NameLinks& links, const HasModule& has, std::string_view original,
                std::string_view diffusers, const NameLinks& inner) {
  for (size_t n = 0; has(numbered_block(original, n)) || has(numbered_block(diffusers, n)); ++n)
    link_block(links, numbered_block(original, n), numbered_block(diffusers, n), inner);
}

NameLinks flux_links(const HasModule& has) {
  NameLinks links{{"img_in", "x_embedder"},
                  {"txt_in", "context_embedder"},
                  {"time_in.in_layer", "time_text_embed.timestep_embedder.linear_1"},
                  {"time_in.out_layer", "time_text_embed.timestep_embedder.linear_2"},
                  {"vector_in.in_layer", "time_text_embed.text_embedder.linear_1"},
                  {"vector_in.out_layer", "time_text_embed.text_embedder.linear_2"},
                  {"guidance_in.in_layer", "time_text_embed.guidance_embedder.linear_1"},
                  {"guidance_in.out_layer", "time_text_embed.guidance_embedder.linear_2"},
                  {"final_layer.linear", "proj_out"},
                  {"final_layer.adaLN_modulation.1", "norm_out.linear", true}};
  link_stack(links, has, "double_blocks", "transformer_blocks",
             {{"img_attn.qkv", "attn.to_q attn.to_k attn.to_v"},
              {"txt_attn.qkv", "attn.add_q_proj attn.add_k_proj attn.add_v_proj"},
              {"img_attn.proj", "attn.to_out.0"},
              {"txt_attn.proj", "attn.to_add_out"},
              {"img_mlp.0", "ff.net.0.proj"},
              {"img_mlp.2", "ff.net.2"},
              {"txt_mlp.0", "ff_context.net.0.proj"},
              {"txt_mlp.2", "ff_context.net.2"},
              {"img_mod.lin", "norm1.linear"},
              {"txt_mod.lin", "norm1_context.linear"}});
  link_stack(links, has, "single_blocks", "single_transformer_blocks",
             {{"linear1", "attn.to_q attn.to_k attn.to_v proj_mlp"},
              {"linear2", "proj_out"},
              {"modulation.lin", "norm.linear"}});
  return links;
}

// The original UNet numbers its blocks right through. Each level has `layers` of them and then one
// that halves the image, and on the way up one more layer, the last of which doubles it.
NameLinks unet_links(const HasModule& has) {
  NameLinks links{{"input_blocks.0.0", "conv_in"},
                  {"out.2", "conv_out"},
                  {"time_embed.0", "time_embedding.linear_1"},
                  {"time_embed.2", "time_embedding.linear_2"},
                  {"label_emb.0.0", "add_embedding.linear_1"},
                  {"label_emb.0.2", "add_embedding.linear_2"},
                  {"middle_block.1", "mid_block.attentions.0"}};
  const NameLinks resnet{{"in_layers.2", "conv1"},
                         {"out_layers.3", "conv2"},
                         {"emb_layers.1", "time_emb_proj"},
                         {"skip_connection", "conv_shortcut"}};
  link_block(links, "middle_block.0", "mid_block.resnets.0", resnet);
  link_block(links, "middle_block.2", "mid_block.resnets.1", resnet);
  size_t layers = 0;
  while (has(numbered_block("down_blocks.0.resnets", layers)) ||
         has(numbered_block("input_blocks", layers + 1) + ".0.in_layers"))
    ++layers;
  for (size_t n = 0; layers > 0; ++n) {
    const size_t level = n / (layers + 1), layer = n % (layers + 1);
    const std::string input = numbered_block("input_blocks", n + 1),
                      output = numbered_block("output_blocks", n),
                      down = numbered_block("down_blocks", level),
                      up = numbered_block("up_blocks", level);
    if (!has(output) && !has(numbered_block(up + ".resnets", layer))) break;
    const std::string attention = numbered_block(up + ".attentions", layer);
    link_block(links, output + ".0", numbered_block(up + ".resnets", layer), resnet);
    links.push_back({output + ".1", attention});
    if (layer < layers) {
      link_block(links, input + ".0", numbered_block(down + ".resnets", layer), resnet);
      links.push_back({input + ".1", numbered_block(down + ".attentions", layer)});
    } else {
      const bool attends = has(attention) || has(output + ".2");
      links.push_back({input + ".0.op", down + ".downsamplers.0.conv"});
      links.push_back({output + (attends ? ".2.conv" : ".1.conv"), up + ".upsamplers.0.conv"});
    }
  }
  return links;
}

// SD 2 and SDXL keep a text encoder as OpenCLIP names it.
NameLinks open_clip_links(const HasModule& has) {
  NameLinks links;
  link_stack(links, has, "transformer.resblocks", "encoder.layers",
             {{"attn.in_proj_weight", "self_attn.q_proj self_attn.k_proj self_attn.v_proj"},
              {"attn.out_proj", "self_attn.out_proj"},
              {"mlp.c_fc", "mlp.fc1"},
              {"mlp.c_proj", "mlp.fc2"}});
  return links;
}

// Other classes of Diffusers have some of the same names, which need not mean the same.
NameLinks links_of_model(const Checkpoint& model, const HasModule& has) {
  const Json config = model.try_read_json();
  const std::string kind = text_at(config, "_class_name");
  if (kind == "FluxTransformer2DModel" || has("double_blocks")) return flux_links(has);
  if ((kind == "UNet2DConditionModel" && !value_at(config, "layers_per_block").is_array()) ||
      has("input_blocks"))
    return unet_links(has);
  return has("transformer.resblocks") ? open_clip_links(has) : NameLinks();
}

// Lists what follows `path` in the name of each weight that it is, or that lies under it.
Names weights_under(const Tensors& tensors, const std::string& path) {
  Names endings;
  if (tensors.contains(path)) endings.emplace_back();
  const std::string prefix = path + ".";
  for (auto at = tensors.lower_bound(prefix); at != tensors.end() && at->first.starts_with(prefix);
       ++at)
    if (at->first.ends_with(".weight")) endings.push_back(at->first.substr(path.size()));
  return endings;
}

// CLIP's modules lie under `text_model` in some releases of transformers, and not in others.
std::string flat_path(std::string_view path) {
  constexpr std::string_view kWrapper = "text_model_";
  std::string flat(path);
  std::ranges::replace(flat, '.', '_');
  return flat.starts_with(kWrapper) ? flat.substr(kWrapper.size()) : flat;
}

}  // namespace

bool is_of_original_denoiser(std::string_view name) {
  return name.starts_with(kDenoiserRoot) || name.starts_with("input_blocks.") ||
         name.starts_with("double_blocks.");
}

bool has_name_under(const Tensors& tensors, std::string_view prefix) {
  const auto first = tensors.lower_bound(prefix);
  return first != tensors.end() && first->first.starts_with(prefix);
}

DiffusionModules::DiffusionModules(const Checkpoint& model, std::string_view root) : root_(root) {
  const Tensors& tensors = model.tensors;
  const auto add = [&](ByFlatPath& index, const std::string& weight, std::vector<StoredRows> rows,
                       bool swaps_halves) {
    const std::string_view path = module_of(weight);
    index[flat_path(path.substr(root.size()))].push_back(
        {std::string(path), std::move(rows), swaps_halves});
  };
  for (const auto& [name, tensor] : tensors)
    if (name.starts_with(root) && name.substr(root.size()).ends_with(".weight"))
      add(own_, name, {{{name}}}, false);

  const auto has = [&](const std::string& path) {
    return has_name_under(tensors, fmt::format("{}{}.", root, path));
  };
  for (const NameLink& link : links_of_model(model, has)) {
    const std::string original = root_ + link.original;
    Names parts;
    for (const std::string_view part : split_at(link.diffusers, " "))
      parts.push_back(fmt::format("{}{}", root, part));
    for (const std::string& ending : weights_under(tensors, original))
      for (size_t part = 0; part < parts.size(); ++part)
        add(translated_, parts[part] + ending,
            {{{original + ending}, false, parts.size() > 1 ? parts : Names(), part}},
            link.swaps_halves);
    for (const std::string& ending : weights_under(tensors, parts[0])) {
      std::vector<StoredRows> rows;
      rows.reserve(parts.size());
      for (const std::string& part : parts) rows.push_back({{part + ending}});
      add(translated_, original + ending, std::move(rows), link.swaps_halves);
    }
  }
}

std::vector<DiffusionModule> DiffusionModules::find(std::string_view path) const {
  for (const ByFlatPath* index : {&own_, &translated_}) {
    const auto found = index->find(flat_path(path));
    if (found == index->end()) continue;
    const auto exact =
        std::ranges::find(found->second, root_ + std::string(path), &DiffusionModule::path);
    return exact != found->second.end() ? std::vector{*exact} : found->second;
  }
  return {};
}

}  // namespace graftfs
