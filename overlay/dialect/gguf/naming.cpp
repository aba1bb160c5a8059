#include "overlay/dialect/gguf/naming.h"

#include <algorithm>

#include "base/error.h"
#include "overlay/dialect/gguf/mix.h"
#include "overlay/dialect/gguf/stack.h"
#include "overlay/model/quant/blocks.h"
#include "overlay/model/quant/changes.h"
#include "overlay/model/quant/decoded.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

bool take_prefix(std::string_view& name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return false;
  name.remove_prefix(prefix.size());
  return true;
}

class GgufNamer {
 public:
  GgufNamer(const Architecture& architecture, const Json& family, const TransformContext& context)
      : architecture_(architecture),
        family_(family),
        context_(context),
        layers_(context.gguf.count("block_count")) {}

  void add(const std::string& name, const Tensor& tensor) {
    // Old checkpoints store this buffer.
    if (name.ends_with("rotary_emb.inv_freq")) return;
    std::string_view rest = name;
    while (take_prefix(rest, "model.") || take_prefix(rest, "language_model.")) continue;
    const bool is_mtp = family_.contains("mtp") && take_prefix(rest, "mtp.");
    if (architecture_.is(name, Mark::Tower)) {
      ++result_.of_towers;
    } else if (!is_mtp && architecture_.is_mtp(name)) {
      ++result_.of_mtp;
    } else if (const auto layer = cut_at_number(
                   rest, [](std::string_view prefix) { return prefix == "layers"; })) {
      if (is_mtp) result_.mtp_blocks = std::max(result_.mtp_blocks, layer->number + 1);
      add_to_block(layer->number + (is_mtp ? layers_ : 0), "layer",
                   layer->rest.substr(!layer->rest.empty()), tensor);
    } else if (is_mtp) {
      add_to_block(layers_, "mtp", rest, tensor);
    } else {
      place("", rule_for("tensors", rest), plain(tensor));
    }
  }

  GgufTensors finish() && {
    const uint64_t count = context_.gguf.count("expert_count");
    for (const auto& [where, experts] : experts_) {
      const auto& [lead, name] = where;
      if (experts.size() != count || experts.rbegin()->first != count - 1)
        fail("{}{} is there for {}, but the config has {}, numbered from 0", lead, name,
             count_of(experts.size(), "expert"), count);
      std::vector<Tensor> parts;
      for (const auto& entry : experts) parts.push_back(entry.second);
      place(lead, rule_for("layer", name), with_context(lead + name, [&] { return stack(parts); }));
    }
    return std::move(result_);
  }

 private:
  struct Rule {
    std::string_view results, suffix;
  };

  Rule rule_for(const char* section, std::string_view name) const {
    const std::string_view module = name.ends_with(".bias") ? parent_of(name) : module_of(name);
    const std::string_view suffix = name.substr(module.size());
    const Json &rules = family_.at(section), &biases = family_.at("biases");
    if (const auto found = rules.find(module); found != rules.end()) {
      const std::string_view results = found->get_ref<const std::string&>();
      if (suffix != ".bias" ||
          std::ranges::count(biases, Json(results.substr(0, results.find(' ')))) > 0)
        return {results, suffix};
    }
    fail("llama.cpp's {} has no place for this tensor; `strip` or `rename` it first",
         context_.gguf.architecture());
  }

  Tensor plain(const Tensor& tensor) const {
    const QuantFormat* format = format_of(tensor);
    if (format == nullptr) return {tensor.dtype(), tensor.shape(), float_data(tensor)};
    if (format->transposed && family_.contains("keeps_mxfp4"))
      return repacked_mxfp4(*tensor.quantized());
    return decoded(tensor, tensor.dtype());
  }

  void add_to_block(uint64_t block, const char* section, std::string_view name,
                    const Tensor& tensor) {
    const std::string lead = fmt::format("{}.{}.", kBlockPrefix, block);
    const auto expert = cut_at_expert(name);
    if (!expert) return place(lead, rule_for(section, name), plain(tensor));
    const std::string shared = fmt::format("{}N{}", expert->prefix, expert->rest);
    rule_for(section, shared);
    if (!experts_[{lead, shared}].emplace(expert->number, plain(tensor)).second)
      fail("that expert is there twice");
  }

  void place(std::string_view lead, const Rule& rule, const Tensor& source) {
    for (const std::string_view result : split_at(rule.results, ", ")) {
      const std::vector<std::string_view> words = split_at(result, " ");
      std::string name = fmt::format("{}{}{}", lead, words.front(),
                                     words.front().ends_with(rule.suffix) ? "" : rule.suffix);
      Tensor tensor = source;
      for (const std::string_view word : std::span(words).subspan(1))
        tensor = transformed(word, tensor, context_);
      if (!takes_part_in_mix(name, tensor)) tensor = cast_tensor(tensor, Dtype::F32);
      add_tensor(result_.tensors, std::move(name), std::move(tensor));
    }
  }

  const Architecture& architecture_;
  const Json& family_;
  const TransformContext& context_;
  uint64_t layers_;
  // By the block's prefix and the name with N for the number.
  std::map<std::pair<std::string, std::string>, std::map<uint64_t, Tensor>> experts_;
  GgufTensors result_;
};

}  // namespace

GgufTensors rename_for_gguf(const Tensors& tensors, const Architecture& architecture,
                            const Json& family, const TransformContext& context) {
  GgufNamer namer(architecture, family, context);
  for (const auto& entry : tensors)
    with_context(entry.first, [&] { namer.add(entry.first, entry.second); });
  return std::move(namer).finish();
}

}  // namespace graftfs
