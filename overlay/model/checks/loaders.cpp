#include "overlay/model/checks/checks.h"

#include <fmt/core.h>

#include <algorithm>

#include "overlay/model/layout/model_layout.h"
#include "overlay/model/quant/config_update.h"
#include "overlay/model/quant/loader_limits.h"
#include "overlay/model/quant/settings.h"

namespace graftfs {
namespace {

class MisreadSearch {
 public:
  MisreadSearch(const Checkpoint& model, const Architecture& architecture)
      : model_(model),
        architecture_(architecture),
        kinds_(kinds_of_weights(model.tensors, architecture)) {}

  std::vector<std::string> run() && {
    if (model_.gguf && architecture_.loader().value_or(Loader::LlamaCpp) != Loader::LlamaCpp)
      return {fmt::format(
          "{} does not load a folder that holds only GGUF; leave out `for`, or say llama.cpp",
          names_of(*architecture_.loader()).in_message)};
    if (model_.gguf) return {};
    if (architecture_.loader() == Loader::LlamaCpp)
      return {"llama.cpp reads only GGUF; end with a step such as `quantize: gguf-q8_0`"};
    if (const auto loader = architecture_.loader(); loader && loader != Loader::MlxLm)
      report({*loader}, "only mlx-lm reads experts under that name", "start from the Hub's layout",
             [](std::string_view name, const Tensor&) { return contains(name, ".switch_mlp."); });
    const auto quantized = std::ranges::find_if(
        kinds_, [](const WeightKind& kind) { return format_of(kind.first->second) != nullptr; });
    if (quantized == kinds_.end() || architecture_.config().empty()) return std::move(messages_);
    Declaration declaration = read_declaration(model_);
    const bool compressed = declaration.method == QuantMethod::CompressedTensors;
    if (!compressed && declaration.method != QuantMethod::Mlx) return std::move(messages_);

    check_method(*quantized->first, compressed);
    check_limits(has_decoding_flag(declaration.config));
    if (compressed) {
      check_partial_blocks();
      // transformers decodes what it converts by the first group, and passes plain weights on
      // only if that is FP8.
      const SettingsIndex settings(declaration);
      const bool packed =
          !settings.groups().empty() &&
          text_at(settings.groups().front().settings->json, "format") != "float-quantized";
      check_expert_schemes(packed);
      check_converted_weights(packed);
      check_sglang_names(declaration);
    }
    return std::move(messages_);
  }

 private:
  using Entry = Tensors::value_type;

  // Reports the weights that pass `test`, by the first of them.
  void report(std::vector<Loader> loaders, std::string_view cause, std::string_view way_out,
              const auto& test) {
    if (const auto asked = architecture_.loader())
      std::erase_if(loaders, [&](Loader loader) { return loader != *asked; });
    if (loaders.empty()) return;
    const Entry* first = nullptr;
    uint64_t count = 0;
    for (const WeightKind& kind : kinds_) {
      if (!test(kind.first->first, kind.first->second)) continue;
      if (first == nullptr) first = kind.first;
      count += kind.count;
    }
    if (first == nullptr) return;
    messages_.push_back(
        fmt::format("{} would misread {}{}: {}; {}", loaders_text(loaders), first->first,
                    count > 1 ? fmt::format(" and {}", count_of(count - 1, "more weight")) : "",
                    cause, way_out));
  }

  // Without `for`, the scheme itself says whom the view is for.
  void check_method(const Entry& quantized, bool compressed) {
    const auto loader = architecture_.loader();
    if (!loader || compressed != (loader == Loader::MlxLm)) return;
    const std::string& scheme = format_of(quantized.second)->name;
    if (compressed && architecture_.has("mlx_reads_packed") && scheme == "w4a16") return;
    messages_.push_back(fmt::format("{} does not read {}; use {}", names_of(*loader).in_message,
                                    scheme, compressed ? "mlx-q4 or mlx-q8" : "fp8 or w4a16"));
  }

  std::string way_out_of(const LoaderLimit& limit) const {
    if (!limit.way_out.empty()) return std::string(limit.way_out);
    if (limit.remedy == LoaderLimit::Remedy::Decode)
      return "give all weights one scheme, and set quantization_config.dequantize";
    if (limit.remedy != LoaderLimit::Remedy::SpareIfAsked || architecture_.loader())
      return "`skip` such weights";
    return fmt::format("`skip` such weights, or add `--for {}`",
                       names_of(limit.loaders.front()).in_recipe);
  }

  void check_limits(bool decodes_on_load) {
    for (const LoaderLimit& limit : loader_limits())
      if (limit.remedy != LoaderLimit::Remedy::Decode || !decodes_on_load)
        report(limit.loaders, limit.cause, way_out_of(limit),
               [&](std::string_view name, const Tensor& tensor) {
                 return limit.is_hit(architecture_, name, tensor);
               });
  }

  void check_partial_blocks() {
    const auto cut_short = [](uint64_t side, uint64_t block) {
      return side > block && side % block != 0;
    };
    report({Loader::Transformers, Loader::Vllm}, "it ends in partial blocks", "use fp8",
           [&](std::string_view, const Tensor& tensor) {
             const QuantFormat* format = format_of(tensor);
             return format != nullptr && format->problem.empty() && format->block_rows > 1 &&
                    (cut_short(tensor.shape()[0], format->block_rows) ||
                     cut_short(tensor.shape()[1], format->encoding.group_size));
           });
  }

  void check_expert_schemes(bool packed) {
    if (!architecture_.has("stacks_experts")) return;
    const QuantFormat* first = nullptr;
    report({Loader::Transformers}, "it decodes all experts by one scheme", "give them all the same",
           [&](std::string_view name, const Tensor& tensor) {
             const QuantFormat* format = format_of(tensor);
             if (format == nullptr || !cut_at_expert(name) || architecture_.is_mtp(name))
               return false;
             if (first == nullptr) first = format;
             return format != first && format->settings->key != first->settings->key;
           });
    if (!packed) return;
    report({Loader::Transformers}, "it takes all experts of such a model for packed",
           "quantize the experts too, or use fp8",
           [&](std::string_view name, const Tensor& tensor) {
             return is_plain(tensor) && is_matrix(name, tensor) && cut_at_expert(name) &&
                    !architecture_.is_mtp(name);
           });
  }

  // Its rules for cutting and joining stored weights expect scales on what they make.
  void check_converted_weights(bool packed) {
    for (const auto& rule : architecture_.fact("converts_into").items()) {
      bool is_made = false, has_scales = false;
      for (const WeightKind& kind : kinds_) {
        const auto& [name, tensor] = *kind.first;
        if (!architecture_.memory_names(name).front().ends_with(rule.key())) continue;
        is_made = true;
        has_scales |= format_of(tensor) != nullptr;
      }
      if (has_scales || (rule.value() == 1 && !(packed && is_made))) continue;
      return report(
          {Loader::Transformers},
          fmt::format("it fails to make a plain {} in a model that is quantized so", rule.key()),
          rule.value() == 1 ? "use fp8" : "use another loader",
          [](std::string_view, const Tensor& tensor) { return format_of(tensor) != nullptr; });
    }
  }

  void check_sglang_names(Declaration& declaration) {
    const std::vector<Json*> lists = ignore_lists(declaration);
    const ModuleRules ignored =
        ignore_rules(lists.empty() ? Json::array() : *lists.front(), declaration.method);
    const SettingsIndex settings(declaration);
    const bool is_mixed = settings.groups().size() > 1;
    report({Loader::Sglang}, "it knows the module by a name that the config does not list",
           "quantize with `--for sglang`", [&](std::string_view name, const Tensor& tensor) {
             const QuantFormat* format = format_of(tensor);
             if (format != nullptr ? !is_mixed : !ignored.understood()) return false;
             return std::ranges::any_of(
                 sglang_aliases(architecture_, name, tensor), [&](const std::string& alias) {
                   const SettingsPtr found = ignored.covers(alias) ? nullptr : settings.find(alias);
                   return found && (format == nullptr || found->key != format->settings->key);
                 });
           });
    if (architecture_.has("sglang_quantizes_mtp"))
      report({Loader::Sglang}, "it takes this family's MTP head for quantized",
             "quantize the head too, or do not speculate with it",
             [&](std::string_view name, const Tensor& tensor) {
               return is_plain(tensor) && is_matrix(name, tensor) && contains(name, "layers.") &&
                      architecture_.is_mtp(name) && is_linear(architecture_, name);
             });
  }

  const Checkpoint& model_;
  const Architecture& architecture_;
  const std::vector<WeightKind> kinds_;
  std::vector<std::string> messages_;
};

}  // namespace

std::vector<std::string> find_misreads(const Checkpoint& model, const Architecture& architecture) {
  if (!model.loader && std::ranges::none_of(model.tensors, [](const auto& entry) {
        return format_of(entry.second);
      }))
    return {};
  return MisreadSearch(model, architecture).run();
}

}  // namespace graftfs
