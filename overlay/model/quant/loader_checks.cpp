#include <algorithm>

#include "overlay/model/layout/experts.h"
#include "overlay/model/quant/config_update.h"
#include "overlay/model/quant/loader_limits.h"

namespace graftfs {
namespace {

class LoaderCheck {
 public:
  LoaderCheck(const Checkpoint& model, const ModelLayout& layout, Diagnostics& diagnostics)
      : model_(model),
        layout_(layout),
        kinds_(kinds_of_weights(model.tensors, layout)),
        diagnostics_(diagnostics) {}

  void run() {
    if (const auto loader = layout_.loader(); loader && loader != Loader::MlxLm)
      report({*loader}, "only mlx-lm reads experts under that name", "start from the Hub's layout",
             [](std::string_view name, const Tensor&) { return NameMap::is_mlx_stack(name); });
    const auto quantized = std::ranges::find_if(
        kinds_, [](const WeightKind& kind) { return format_of(kind.first->second) != nullptr; });
    if (quantized == kinds_.end() || layout_.config().empty()) return;
    Declaration declaration = read_declaration(model_);
    const bool compressed = declaration.method == QuantMethod::CompressedTensors;
    if (!compressed && declaration.method != QuantMethod::Mlx) return;
    check_method(*quantized->first, compressed);
    check_limits(has_decoding_flag(declaration.config));
    if (compressed) {
      if (is_for_sentence_transformers(model_))
        check_sentence_model(has_decoding_flag(declaration.config));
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
  }

 private:
  using Entry = Tensors::value_type;

  // Reports the weights that pass `test` in one diagnostic, which names the first.
  void report(std::vector<Loader> loaders, std::string_view cause, std::string_view way_out,
              const auto& test) {
    const Entry* first = nullptr;
    uint64_t count = 0;
    for (const WeightKind& kind : kinds_) {
      if (!test(kind.first->first, kind.first->second)) continue;
      if (first == nullptr) first = kind.first;
      count += kind.count;
    }
    if (first == nullptr) return;
    diagnostics_
        .report(code::kLoaderMisreads, "would misread {}{}: {}; {}", first->first,
                count > 1 ? fmt::format(" and {}", count_of(count - 1, "more weight")) : "", cause,
                way_out)
        .concerning(std::move(loaders));
  }

  // Without `for`, the scheme itself says which loaders the view is for.
  void check_method(const Entry& quantized, bool compressed) {
    const auto loader = layout_.loader();
    if (!loader || compressed != (loader == Loader::MlxLm)) return;
    const std::string& scheme = format_of(quantized.second)->name;
    if (compressed && layout_.has(Trait::MlxReadsPacked) && scheme == "w4a16") return;
    diagnostics_
        .report(code::kWrongLoader, "does not read {}; use {}", scheme,
                compressed ? "mlx-q4 or mlx-q8" : "fp8 or w4a16")
        .concerning({*loader});
  }

  std::string way_out_of(const LoaderLimit& limit) const {
    if (!limit.way_out.empty()) return std::string(limit.way_out);
    if (limit.remedy == LoaderLimit::Remedy::Decode)
      return "give all weights one scheme, and set quantization_config.dequantize";
    if (limit.remedy != LoaderLimit::Remedy::SkipIfAsked || layout_.loader())
      return "`skip` such weights";
    return fmt::format("`skip` such weights, or add `--for {}`",
                       names_of(limit.loaders.front()).in_recipe);
  }

  void check_limits(bool decodes_on_load) {
    for (const LoaderLimit& limit : loader_limits())
      if (limit.remedy != LoaderLimit::Remedy::Decode || !decodes_on_load)
        report(limit.loaders, limit.cause, way_out_of(limit),
               [&](std::string_view name, const Tensor& tensor) {
                 return limit.is_hit(layout_, name, tensor);
               });
  }

  void check_sentence_model(bool decodes_on_load) {
    report({Loader::Transformers}, "sentence-transformers does not get the weight decoded",
           "`dequantize`, and then `quantize` with one scheme and its default choice of weights",
           [&](std::string_view name, const Tensor& tensor) {
             return decodes_on_load ? is_quantized_and_converted(layout_, name, tensor)
                                    : format_of(tensor) != nullptr;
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
    if (!layout_.has(Trait::StacksExperts)) return;
    const QuantFormat* first = nullptr;
    report({Loader::Transformers}, "it decodes all experts by one scheme", "give them all the same",
           [&](std::string_view name, const Tensor& tensor) {
             const QuantFormat* format = format_of(tensor);
             if (format == nullptr || !cut_at_expert(name) || layout_.is_mtp(name)) return false;
             if (first == nullptr) first = format;
             return format != first && format->settings->key != first->settings->key;
           });
    report({Loader::Transformers}, "it does not read the zero points of experts",
           "use another loader", [&](std::string_view name, const Tensor& tensor) {
             const QuantFormat* format = format_of(tensor);
             return format != nullptr && format->offsets != QuantFormat::Offsets::None &&
                    cut_at_expert(name) && !layout_.is_mtp(name);
           });
    if (!packed) return;
    report({Loader::Transformers}, "it takes all experts of such a model for packed",
           "quantize the experts too, or use fp8",
           [&](std::string_view name, const Tensor& tensor) {
             return is_plain(tensor) && is_matrix(name, tensor) && cut_at_expert(name) &&
                    !layout_.is_mtp(name);
           });
  }

  // transformers' rules for cutting and joining stored weights expect scales on their results.
  void check_converted_weights(bool packed) {
    for (const auto& [made, sources] : layout_.family().converts_into) {
      bool is_made = false, has_scales = false;
      for (const WeightKind& kind : kinds_) {
        const auto& [name, tensor] = *kind.first;
        if (!layout_.names().in_memory(name).front().ends_with(made)) continue;
        is_made = true;
        has_scales |= format_of(tensor) != nullptr;
      }
      if (has_scales || (sources == 1 && !(packed && is_made))) continue;
      return report(
          {Loader::Transformers},
          fmt::format("it fails to make a plain {} in a model that is quantized so", made),
          sources == 1 ? "use fp8" : "use another loader",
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
                 layout_.names().modules_in_sglang(name, tensor), [&](const std::string& alias) {
                   const SettingsPtr found = ignored.covers(alias) ? nullptr : settings.find(alias);
                   return found && (format == nullptr || found->key != format->settings->key);
                 });
           });
    if (layout_.has(Trait::SglangQuantizesMtp))
      report({Loader::Sglang}, "it takes this family's MTP head for quantized",
             "quantize the head too, or do not speculate with it",
             [&](std::string_view name, const Tensor& tensor) {
               return is_plain(tensor) && is_matrix(name, tensor) && cut_at_layer(name) &&
                      layout_.is_mtp(name) && layout_.is_linear(name);
             });
  }

  const Checkpoint& model_;
  const ModelLayout& layout_;
  const std::vector<WeightKind> kinds_;
  Diagnostics& diagnostics_;
};

}  // namespace

void check_loaders(const Checkpoint& model, const ModelLayout& layout, Diagnostics& diagnostics) {
  const auto is_quantized = [](const auto& entry) { return format_of(entry.second) != nullptr; };
  if (model.loader || std::ranges::any_of(model.tensors, is_quantized))
    LoaderCheck(model, layout, diagnostics).run();
}

}  // namespace graftfs
