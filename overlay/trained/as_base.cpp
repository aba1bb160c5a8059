#include "overlay/trained/as_base.h"

#include <algorithm>
#include <set>
#include <utility>

#include "overlay/dialect/dialect.h"
#include "overlay/dialect/from_mlx.h"
#include "overlay/model/layout/checks.h"
#include "overlay/model/layout/stock.h"
#include "overlay/model/lora/own_adapters.h"
#include "overlay/model/names.h"
#include "overlay/model/quant/decoded_weights.h"
#include "overlay/model/quant/forms.h"
#include "overlay/model/quant/stored_weights.h"
#include "overlay/recipe/keys.h"
#include "overlay/source/file_names.h"
#include "overlay/steps/lora.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/trained/placement.h"
#include "overlay/trained/saved_files.h"
#include "overlay/trained/saved_ties.h"

namespace graftfs {
namespace {

constexpr std::string_view kFrozenHint =
    "; if they were frozen, `graft` them in a view of its own, and give that view the base";

std::string label_or(const Checkpoint& model, const char* otherwise) {
  return model.stored ? model.stored->label : otherwise;
}

// Gives the model transformers' form and decodes what is quantized, which reads nothing yet.
// Returns whether anything was quantized.
bool make_plain(Checkpoint& model, std::optional<Dtype> dtype, Diagnostics& diagnostics) {
  if (const Dialect& own = *model.dialect; &own != &transformers_dialect())
    model = own.to_transformers(std::move(model), diagnostics);
  refuse_unknown_quantization(model);
  if (!dtype)
    if (const Json declared = ModelLayout(model).value(Setting::Dtype); declared.is_string())
      dtype = float_dtype_named(declared.get<std::string>());
  bool was_quantized = false;
  for (const auto& [name, tensor] : model.tensors) {
    if (format_of(tensor) == nullptr) continue;
    decode_weight(model, name, Tensor(tensor), dtype.value_or(Dtype::BF16));
    was_quantized = true;
  }
  if (was_quantized) {
    set_aside_leftover_scales(model);
    erase_declaration(model);
  }
  return was_quantized;
}

// A folder from which the weights were left out may still have their index, or Git LFS pointers.
bool has_weights_at_top(const Checkpoint& folder) {
  return std::ranges::any_of(folder.files, [](const auto& entry) {
    const auto& [name, file] = entry;
    if (contains(name, "/") || !is_usual_weights(name) || name.ends_with(kGgufEnding)) return false;
    if (!file.folder || file.folder->is_remote()) return true;
    const DataPtr data = file.open(name);
    return data->size() < kLfsPointerStart.size() ||
           read_all(*slice(data, 0, kLfsPointerStart.size())) != kLfsPointerStart;
  });
}

// Tells the part of each tensor. A projector goes with its tower.
class ModelParts {
 public:
  ModelParts(const Tensors& tensors, const ModelLayout& layout) : layout_(layout) {
    if (std::ranges::none_of(tensors,
                             [&](auto& each) { return layout.is(each.first, Mark::InVision); }))
      other_ = Part::Audio;
    const std::optional<Inventory> inventory = find_inventory(layout, true);
    if (!inventory) return;
    for (const ImpliedTensor& implied : inventory->tensors)
      if (!implied.is_for_text) beside_text_.insert(kind_in_memory(Shortage{&implied, 0}.name()));
    for (const Stock::Entry entry : take_stock(tensors, layout, *inventory, {}).strangers)
      if (std::ranges::any_of(inventory->ignored,
                              [&](const Pattern& each) { return each.matches(entry->first); }))
        unloaded_.insert(entry->first);
  }

  Part of(const std::string& name) const {
    if (layout_.is_mtp(name)) return Part::Mtp;
    const Part part = layout_.part_of(name);
    if (is_beside_language_model(part)) return part == Part::OtherTower ? other_ : part;
    return !beside_text_.empty() && !has_token_rows(layout_, name) &&
                   beside_text_.contains(kind_in_memory(name))
               ? other_
               : Part::Decoder;
  }

  // Whether transformers passes over it, so that no model in memory has it.
  bool is_unloaded(const std::string& name) const { return unloaded_.contains(name); }

 private:
  std::string kind_in_memory(std::string_view name) const {
    return without_numbers(layout_.names().canonical(name));
  }

  const ModelLayout& layout_;
  Part other_ = Part::Vision;
  std::set<std::string> beside_text_, unloaded_;
};

// Makes one model of a checkpoint and its base.
class BaseFitting {
 public:
  BaseFitting(const Checkpoint& saved, const Checkpoint& base, const BaseOptions& options,
              Diagnostics& diagnostics)
      : saved_(saved),
        base_(base),
        options_(options),
        diagnostics_(diagnostics),
        layout_(base),
        ties_(base.tensors, layout_),
        model_(base) {}

  Checkpoint with_adapter() && {
    widen();
    merge_whole_adapter(model_, saved_, diagnostics_);
    return std::move(*this).finish();
  }

  Checkpoint with_weights() && {
    Placement placement = find_placement(saved_, base_.tensors, ties_, layout_);
    if (placement.ambiguity) throw Error(*placement.ambiguity);
    if (!placement.lora.is_alone) {
      take_weights(placement);
      follow_stored_forms();
    }
    if (!placement.lora.tensors.empty()) {
      widen();
      merge_held_lora(model_, placement.lora, saved_, diagnostics_);
    }
    if (ModelLayout(model_).count(Setting::VocabularySize) !=
        layout_.count(Setting::VocabularySize))
      take_resized_tokenizer(model_, saved_, diagnostics_);
    settle_saved_files(model_, saved_, diagnostics_);
    keep_own_adapters();
    return std::move(*this).finish();
  }

  Checkpoint with_own_dialect() && {
    model_ = saved_.dialect->to_base(saved_, base_, options_.dtype, diagnostics_);
    return std::move(*this).finish();
  }

 private:
  // What the base knew of its own weights holds only for those that were taken from it.
  void follow_stored_forms() {
    DecodedWeights known;
    if (!saved_.decoded.empty())
      known = follow_decoded(saved_.decoded, saved_.tensors, model_.tensors);
    for (const auto& entry : base_.decoded)
      if (find_stored_form(model_, entry.first) != nullptr) known.insert(entry);
    model_.decoded = std::move(known);
  }

  // An untied head has the shape and the dtype of its embedding. Null for the head of a task.
  const Tensor* wanted(const std::string& name) const {
    const Ties::Group* group = base_.tensors.contains(name) ? nullptr : ties_.group_of(name);
    for (const std::string& each : group != nullptr ? *group : Ties::Group{name})
      if (const auto found = base_.tensors.find(each); found != base_.tensors.end())
        return &found->second;
    return nullptr;
  }

  void take_weights(Placement& placement) {
    if (placement.stored.empty())
      fail("none of its tensors has a name of the base's; it has {}",
           some_names(names_in(saved_.tensors)));
    model_.tensors = std::move(placement.stored);
    const ModelLayout own(saved_);
    const std::vector<Declared> flags = own.declared(Setting::TieFlag);
    const bool says_untied = !flags.empty() && std::ranges::all_of(flags, [](const Declared& flag) {
      return *flag.value == false;
    });
    settle_saved_ties(model_, base_.tensors, ties_, layout_, says_untied || placement.lora.unties,
                      diagnostics_);
    const Names missing = take_lacking_parts(placement.lora.has_task_head);
    check_shapes(own.count(Setting::VocabularySize));
    const Names unused = names_in(placement.unplaced);
    if (!missing.empty() && !unused.empty() &&
        (layout_.is(missing.back(), Mark::Permuted) || layout_.has(Trait::StoresMoreExperts)))
      fail(
          "transformers reorders {} as it loads, which graftfs cannot undo; save this model with "
          "`save_pretrained`",
          some_names(missing));
    if (!missing.empty())
      fail("it lacks {} of the base: {}{}", count_of(missing.size(), "tensor"), some_names(missing),
           unused.empty()
               ? std::string(kFrozenHint)
               : fmt::format("; and the base has no place for its {}; is it of another class?",
                             some_names(unused)));
    if (unused.empty()) return;
    if (find_adapter_tensor(placement.unplaced) ||
        (placement.lora.tensors.empty() && find_adapter_tensor(saved_.tensors)))
      fail("it holds an adapter of a kind that graftfs cannot merge: {}", some_names(unused));
    diagnostics_.report(code::kLostModule,
                        "the base has no place for {} of {}, which would be "
                        "left out: {}",
                        count_of(unused.size(), "tensor"), label_or(saved_, "the source"),
                        some_names(unused));
  }

  // Returns the names of the weights that are still missing.
  Names take_lacking_parts(bool replaces_head) {
    Names lacking, taken, missing;
    for (const auto& [name, tensor] : base_.tensors)
      if (!model_.tensors.contains(name) && !layout_.is(name, Mark::Buffer) &&
          !layout_.is(name, Mark::Spare))
        lacking.push_back(name);
    if (lacking.empty()) return {};
    const ModelParts parts(base_.tensors, layout_);
    std::set<Part> held{Part::Decoder};
    for (const auto& entry : model_.tensors) held.insert(parts.of(entry.first));
    for (const std::string& name : lacking)
      if (replaces_head && layout_.is_output_head(name))
        model_.tensors.emplace(name, base_.tensors.at(name));  // Until the adapter drops it.
      else
        (!held.contains(parts.of(name)) || parts.is_unloaded(name) ? taken : missing)
            .push_back(name);
    for (const std::string& name : taken) model_.tensors.emplace(name, base_.tensors.at(name));
    if (!taken.empty())
      diagnostics_.report(code::kStepNote, "took {} from the base, which the source lacks: {}",
                          count_of(taken.size(), "tensor"), some_names(taken));
    return missing;
  }

  // Only the number of tokens may differ, if it does so everywhere.
  void check_shapes(std::optional<uint64_t> saved_vocabulary) {
    const std::optional<uint64_t> vocabulary = layout_.count(Setting::VocabularySize);
    const bool may_be_short = may_lack_last_rank(saved_);
    std::optional<uint64_t> tokens;
    for (const auto& [name, tensor] : model_.tensors) {
      Shape shape = wanted(name)->shape();
      if (!shape.empty() && shape[0] == vocabulary && has_token_rows(layout_, name) &&
          tensor.shape().size() == shape.size()) {
        const uint64_t rows = tensor.shape()[0];
        const bool is_credible = rows > shape[0] || rows == saved_vocabulary || !may_be_short;
        if (!tokens) tokens = is_credible && rows > 0 ? rows : shape[0];
        shape[0] = *tokens;
      }
      if (tensor.shape() != shape)
        fail("'{}' is {}, but the base needs {}; {}", name, shape_text(tensor.shape()),
             shape_text(shape),
             may_be_short ? kLastRankHint : "was it trained from this base, and saved whole?");
    }
    if (tokens && tokens != vocabulary) set_vocabulary_size(model_, *tokens, diagnostics_);
  }

  // With `only`, it casts just the tensors that are to have that dtype.
  void cast_all(std::optional<Dtype> only = {}) {
    const auto is_float = [](Dtype dtype) { return is_plain_float(dtype) || dtype == Dtype::F64; };
    for (auto& [name, tensor] : model_.tensors) {
      if (tensor.is_absent()) continue;
      const Tensor* usual = wanted(name);
      Dtype dtype = usual != nullptr && !usual->is_absent() ? usual->dtype() : tensor.dtype();
      if (is_float(dtype)) dtype = options_.dtype.value_or(dtype);
      if (dtype == tensor.dtype() || dtype != only.value_or(dtype)) continue;
      if (!is_float(tensor.dtype()) || !is_plain_float(dtype))
        fail("'{}' is {}, which graftfs does not convert to the base's {}", name,
             dtype_name(tensor.dtype()), dtype_name(dtype));
      const bool is_as_decoded = find_stored_form(model_, name) != nullptr;
      tensor = cast_tensor(tensor, dtype);
      if (!is_as_decoded) continue;
      DecodedWeight known = *model_.decoded.at(name);
      known.decoded = tensor;
      model_.decoded[name] = std::make_shared<const DecodedWeight>(std::move(known));
    }
  }

  // An adapter is merged in the wider dtype, so that the sum is rounded only once.
  void widen() { cast_all(Dtype::F32); }

  // An adapter's files beside the saved weights belong to them, and not to the base.
  void keep_own_adapters() {
    for (const OwnAdapter& own : own_adapters(saved_)) {
      if (describes_training(own.weights)) continue;
      for (const std::string& name : {own.weights, own.folder + std::string(kAdapterConfigFile)})
        model_.files[name] = saved_.files.at(name);
      model_.stored = saved_.stored;
    }
    merge_loaded_adapter(model_, diagnostics_);
    outgrow_other_adapters(model_, "the view has the base's files", false, diagnostics_);
  }

  Checkpoint finish() && {
    cast_all();
    if (options_.dtype) {
      model_.cast_dtype = options_.dtype;
      if (model_.files.contains(kConfigFile))
        declare_dtype(model_, config_dtype_name(*options_.dtype), true);
    }
    model_.allowed = saved_.allowed;
    model_.loader = saved_.loader;
    if (model_.stored)
      model_.stored = std::make_shared<StoredWeights>(
          StoredWeights{.folder = model_.stored->folder,
                        .label = label_or(saved_, "the source"),
                        .index = base_.stored ? base_.stored->index : std::nullopt,
                        .sound = false});
    return std::move(model_);
  }

  const Checkpoint &saved_, &base_;
  const BaseOptions& options_;
  Diagnostics& diagnostics_;
  const ModelLayout layout_;
  const Ties ties_;
  Checkpoint model_;
};

}  // namespace

Checkpoint load_base_of(const Checkpoint& saved,
                        const std::function<Checkpoint(const LoadRequest&)>& load) {
  if (saved.dialect->has_config()) return load({});
  Checkpoint base = load({.kind = LoadRequest::Kind::FilesOnly, .may_be_merge = true});
  // A view or a merge comes whole.
  if (!base.tensors.empty()) return base;
  const auto config = base.files.find(kConfigFile);
  if (config == base.files.end() || has_weights_at_top(base)) return load({});
  if (const FolderPtr folder = config->second.folder)
    base.stored = std::make_shared<StoredWeights>(
        StoredWeights{.folder = folder, .label = folder->label(), .sound = false});
  std::erase_if(base.files, [](const auto& file) { return stands_for_weights(file.first); });
  erase_declaration(base);
  return base;
}

Checkpoint show_as_base(Checkpoint saved, Checkpoint base, const BaseOptions& options,
                        Diagnostics& diagnostics) {
  const bool is_adapter = is_configured_adapter(saved);
  with_context(label_or(base, "the base"), [&] {
    if (!base.dialect->has_config())
      fail("it is GGUF, and a base must have a config.json{}",
           is_adapter ? "; make the GGUF the source, and give the adapter to `lora`" : "");
    if (!base.tensors.empty() && holds_only_an_adapter(base))
      fail("it is an adapter, and a base must be a whole model");
    merge_loaded_adapter(base, diagnostics);
    check_own_adapters(base, diagnostics);
    for (const OwnAdapter& own : own_adapters(base)) forget_adapter(base, own);
    base.adapters = {};
    if (base.dialect == &mlx_dialect()) narrow_mlx_to_text(base, diagnostics);
    if (make_plain(base, options.dtype, diagnostics) && !options.dtype)
      diagnostics
          .report(code::kConfigsDiffer,
                  "the base is quantized, but the view is not unless `quantize` follows")
          .until({"quantize", "repack"});
  });
  return with_context(label_or(saved, "the source"), [&] {
    if (is_adapter) return BaseFitting(saved, base, options, diagnostics).with_adapter();
    if (!saved.dialect->has_config())
      return BaseFitting(saved, base, options, diagnostics).with_own_dialect();
    make_plain(saved, Dtype::F32, diagnostics);
    return BaseFitting(saved, base, options, diagnostics).with_weights();
  });
}

}  // namespace graftfs
