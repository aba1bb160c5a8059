#include "overlay/dialect/transformers.h"

#include <algorithm>

#include "base/parallel.h"
#include "base/text.h"
#include "overlay/dialect/from_mlx.h"
#include "overlay/dialect/imatrix.h"
#include "overlay/dialect/mixed_forms.h"
#include "overlay/dialect/mlx_settings.h"
#include "overlay/dialect/rotations.h"
#include "overlay/dialect/tokenizer_files.h"
#include "overlay/model/layout/checks.h"
#include "overlay/model/lora/adapter_formats.h"
#include "overlay/model/lora/own_adapters.h"
#include "overlay/model/quant/config_update.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/quant/loader_limits.h"
#include "overlay/model/quant/stored_weights.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// mlx-lm marks the shards that it writes, though other tools may lose the mark.
const Dialect& dialect_as_stored(const Checkpoint& model) {
  const auto format = model.metadata.find("format");
  const bool is_mlx =
      (format != model.metadata.end() && format->second == mlx_dialect().shard_format()) ||
      std::ranges::any_of(model.tensors,
                          [](const auto& entry) {
                            const QuantFormat* own = format_of(entry.second);
                            return own != nullptr && own->declaration->method == QuantMethod::Mlx;
                          }) ||
      (has_mlx_values(model) == true && differs_by_mlx(model));
  return is_mlx ? mlx_dialect() : transformers_dialect();
}

// An adapter holds only the layers that it changes, often beside its base's config.
bool is_adapter_checkpoint(const Checkpoint& model) {
  return is_named_as_adapter(model) || model.tensors.empty() || holds_only_an_adapter(model);
}

bool has_readable_config(const Checkpoint& model, Diagnostics& diagnostics) try {
  model.read_json();
  return true;
} catch (const OutOfDescriptors&) {
  throw;
} catch (const Error& error) {
  diagnostics.add({code::kUnreadableConfig, error.what()});
  return false;
}

void check_lfs_pointers(const Checkpoint& model, Diagnostics& diagnostics) {
  constexpr uint64_t kLongestPointer = 1024;
  for (const auto& [name, file] : model.files) {
    // The Hub serves the file itself, never its LFS pointer.
    if (!file.folder || file.folder->is_remote() || stands_for_weights(name) ||
        !contains_any(name, {"token", "vocab", "merges", "model", ".json", ".jinja"}))
      continue;
    const DataPtr data = file.open(name);
    if (data->size() <= kLongestPointer && read_all(*data).starts_with(kLfsPointerStart))
      diagnostics.report(
          code::kLfsPointer,
          "{}/{} is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`",
          file.folder->label(), name);
  }
}

}  // namespace

const Dialect& transformers_dialect() {
  static const TransformersDialect dialect;
  return dialect;
}

void check_against_config(const Checkpoint& model, const ModelLayout& layout,
                          Diagnostics& diagnostics, unsigned threads) {
  if (!is_adapter_checkpoint(model)) {
    // Each task has its own layout and its own lists, and only the first reads files.
    const ModelLayout second(model);
    Diagnostics quantization, numbering, pointers, inventory;
    parallel_for(2, threads, [&](size_t task) {
      if (task == 0) {
        if (has_readable_config(model, quantization))
          check_quantization_config(model, layout, quantization);
        check_lfs_pointers(model, pointers);
      } else {
        check_numbering(model.tensors, second, numbering);
        check_token_tables(model.tensors, second, inventory);
        check_whole_model(model, second, model.dialect == &mlx_dialect(), inventory);
      }
    });
    for (const Diagnostics* found : {&quantization, &numbering, &pointers, &inventory})
      diagnostics.add(*found);
  }
  check_own_adapters(model, diagnostics);
  report_deferred(model, diagnostics);
}

void TransformersDialect::after_read(Checkpoint& model) const {
  group_quantized(model);
  model.dialect = &dialect_as_stored(model);
}

void TransformersDialect::after_step(const TensorSnapshot& before, Checkpoint& model) const {
  const std::optional<QuantMethod> method = update_quantization_config(before, model);
  if (method == QuantMethod::Mlx) model.dialect = &mlx_dialect();
  // Decoded weights keep MLX's names until they are turned back.
  if (method && model.dialect == &mlx_dialect()) model.is_converted = method == QuantMethod::Mlx;
}

void TransformersDialect::after_last_step(Checkpoint& model, Diagnostics& /*diagnostics*/) const {
  if (model.loader == Loader::MlxLm) spell_settings_for_mlx(model);
}

Checkpoint TransformersDialect::take_over(Checkpoint model, Diagnostics& diagnostics) const {
  const Dialect* own = model.dialect;
  if (own == this) return model;
  if (own == &mlx_dialect()) narrow_mlx_to_text(model, diagnostics);
  return own->to_transformers(std::move(model), diagnostics);
}

void TransformersDialect::check(const Checkpoint& model, Diagnostics& diagnostics,
                                unsigned threads) const {
  const ModelLayout layout(model);
  check_against_config(model, layout, diagnostics, threads);
  if (model.loader == Loader::LlamaCpp)
    diagnostics
        .report(code::kWrongLoader,
                "reads only GGUF; end with a step such as `quantize: gguf-q8_0`")
        .concerning({Loader::LlamaCpp})
        .mended_by(further_step("quantize", "gguf-q8_0"));
  else if (model.loader && !is_adapter_checkpoint(model) && !model.files.contains(kConfigFile) &&
           !model.files.contains("params.json"))
    diagnostics
        .report(code::kLoaderMisreads,
                "cannot load a folder without config.json; name the model that these weights "
                "belong to with `base` (--base)")
        .concerning({*model.loader});
  check_loaders(model, layout, diagnostics);
  check_rotations(model, diagnostics);
  check_token_rows(model, layout, diagnostics);
}

Checkpoint TransformersDialect::quantize(Checkpoint model, const SchemeEntry& entry,
                                         const Node& arguments, StepContext& context) const {
  if (const Node* pre = arguments.find("pre")) pre->refuse("`pre` goes only with a scheme of GGUF");
  if (const Node* types = arguments.find("types"))
    types->refuse(
        "`types` goes only with a scheme of GGUF; to mix others, give each its own `quantize` "
        "with `tensors`");
  const std::optional<Imatrix> imatrix = Imatrix::of_step(model, entry, arguments, context);
  model = take_over(std::move(model), context);
  std::optional<uint64_t> group_size;
  if (const Node* given = arguments.find("group_size")) {
    if (given->integer() <= 0) given->refuse("group_size must be positive");
    group_size = given->integer();
  }
  const std::shared_ptr<const Scheme> scheme = make_scheme(entry.name, group_size);
  refuse_unknown_quantization(model);

  const ModelLayout layout(model);
  Names names = choose_weights(model, layout, scheme->facts(), arguments, context);
  if (names.empty()) return model;
  layout.report_guess(
      "matrices are linear layers unless their names say otherwise, that loaders keep those names, "
      "and that a tied head is lm_head",
      context);
  MovedExperts experts =
      lay_out_experts(model.tensors, layout, std::move(names), entry.family, context);
  convert(model, layout, experts, arguments.find("tensors") == nullptr, context);
  Tensors importances;
  if (imatrix) {
    Names all = experts.chosen;
    all.insert(all.end(), experts.precise.begin(), experts.precise.end());
    importances = imatrix->importances(model, all, context);
  }
  if (!experts.precise.empty())
    encode_weights(model.tensors, std::move(experts.precise), make_scheme(kPreciseScheme), layout,
                   importances);
  encode_weights(model.tensors, std::move(experts.chosen), scheme, layout, importances,
                 context.threads);
  return model;
}

void TransformersDialect::join_scales(Tensors& tensors, const std::string& name) const {
  join_loose_scale(tensors, name);
}

std::optional<LayerStack> TransformersDialect::find_stack(
    const Checkpoint& model, const ModelLayout& layout,
    const std::optional<std::string>& prefix) const {
  model.read_json();  // An unreadable config throws, since it could not be updated.
  return find_layer_stack(model.tensors, layout, prefix);
}

bool TransformersDialect::follow_layers(Checkpoint& model, const ModelLayout& layout,
                                        const LayerStack& stack, const LayerOrder& order,
                                        Diagnostics& diagnostics) const {
  if (layout.config().empty()) return true;
  layout.report_guess("only the usual settings depend on a layer's number", diagnostics);
  if (!stack.declared_count && stack.count_keys.empty()) {
    diagnostics.report(code::kStepNote, "the config has no layer count for {}, and is unchanged",
                       stack.prefixes.front());
    return true;
  }
  if (const std::string& number = layout.family().depends_on_depth;
      !number.empty() && stack.kind == Part::Decoder && !order.changes_nothing())
    diagnostics.report(
        code::kLayerDepth,
        "each layer works out its {} from its place or the count of layers, so those "
        "that are kept will compute differently",
        number);
  return reorder_layer_settings(model, layout, stack, order, diagnostics);
}

std::optional<uint64_t> TransformersDialect::hidden_size(const Checkpoint& model) const {
  model.read_json();  // An unreadable config throws, since it might hide a mismatch.
  const ModelLayout layout(model);
  if (const auto size = layout.count(Setting::HiddenSize)) return size;
  for (const auto& [name, tensor] : model.tensors)
    if (layout.is(name, Mark::InputEmbedding) && !tensor.is_absent() && tensor.shape().size() == 2)
      return tensor.shape()[1];
  return std::nullopt;
}

void TransformersDialect::check_donor(const Checkpoint& model, const Checkpoint& donor) const {
  if (donor.dialect->container() != container()) donor.dialect->check_donor(model, donor);
}

void TransformersDialect::before_graft(Checkpoint& model, const Checkpoint& donor,
                                       const Tensors& grafted, const Names& settings,
                                       Diagnostics& diagnostics) const {
  check_grafted_form(model, donor, grafted);
  if (settings.empty()) return;
  const Json given = donor.read_json();
  Json config = model.read_json();
  const Names donor_sections = language_sections(given);
  for (const std::string& key : settings) {
    if (find_setting(config, key) != nullptr) continue;
    const Json* value = find_setting(given, key);
    if (value == nullptr) {
      diagnostics.report(code::kStepNote, "neither config has {}", key);
      continue;
    }
    for (const std::string& section : language_sections(config))
      if (std::ranges::count(donor_sections, section) > 0)
        make_path(section_at(config, section), key) = *value;
    diagnostics.report(code::kStepNote, "filled {} from the donor's config", key);
  }
  if (!config.empty()) model.write_json(config);
}

std::optional<Metadata> TransformersDialect::edit_metadata(Checkpoint& /*model*/,
                                                           const Node& metadata,
                                                           StepContext& /*context*/) const {
  Metadata pairs;
  if (!metadata.is_null())
    for (const auto& [key, value] : metadata.entries()) pairs.emplace(key.text(), value.text());
  return pairs;
}

}  // namespace graftfs
