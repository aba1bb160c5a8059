// llama.cpp's dialect: its names, and typed keys in place of a config and a tokenizer's files.

#include <algorithm>

#include "overlay/dialect/gguf/block_keys.h"
#include "overlay/dialect/gguf/companions.h"
#include "overlay/dialect/gguf/conversion.h"
#include "overlay/dialect/gguf/mix.h"
#include "overlay/dialect/gguf/projector.h"
#include "overlay/dialect/transformers.h"
#include "overlay/model/tokenizer.h"
#include "overlay/recipe/keys.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// Returns where each tensor of the blocks was, before they were put in this order.
std::vector<Renaming> moves_of_blocks(const Tensors& tensors, const LayerOrder& order) {
  std::vector<Renaming> moves;
  for (const auto& entry : tensors) {
    const auto block = block_of(entry.first);
    if (!block) continue;
    const uint64_t source = block->number < order.sources.size()
                                ? order.sources[block->number]
                                : block->number - order.sources.size() + order.old_count;
    moves.push_back({fmt::format("{}.{}{}", kBlockPrefix, source, block->rest), entry.first});
  }
  return moves;
}

// A weight whose scale was dropped lacks it under any name, and one that replaces it does not.
void carry_dropped_scales(GgufModel& gguf, const GgufModel& source,
                          const std::vector<Renaming>& moves) {
  const std::set<std::string> given = source.dropped;  // A copy, since the source may be the model.
  for (const Renaming& move : moves) {
    const std::string scale = std::string(module_of(move.to)) + ".scale";
    gguf.dropped.erase(scale);
    if (given.contains(std::string(module_of(move.from)) + ".scale")) gguf.dropped.insert(scale);
  }
}

void refuse_scheme_for_projector(const Checkpoint& model) {
  if (gguf_of(model).is_projector())
    fail(
        "this is a projector (mmproj), which takes the schemes mmproj-f16, mmproj-bf16 and "
        "mmproj-q8_0");
}

class LlamaCppDialect final : public Dialect {
  std::string_view container() const override { return "gguf"; }

  // The other steps need a config, or transformers' names.
  void admit(std::string_view step) const override {
    if (is_one_of(step, {"add", "copy", "dequantize", "expect", "files", "graft", "keep", "layers",
                         "lora", "quantize", "rename", "repack", "scale", "strip", "zero"}))
      return;
    fail(further_step("quantize", "gguf-..."),
         "this step does not work on GGUF; make that safetensors with a `base` (--base), and end "
         "with `quantize: gguf-...`{}",
         step == "config" ? ", or set keys with `output: {metadata: ...}`" : "");
  }

  void after_step(const TensorSnapshot& before, Checkpoint& model) const override {
    update_block_count(before, model);
    settle_listed_names(model);
    note_dropped(before, model);
    settle_file_type(model);
  }

  void check(const Checkpoint& model, Diagnostics& diagnostics,
             unsigned /*threads*/) const override {
    report_ignored_tokenizer(model, diagnostics);
    if (gguf_of(model).unknown_pre && !gguf_of(model).keys.contains(kPreTokenizerKey))
      diagnostics
          .report(code::kUnknownPreTokenizer,
                  "tokenizer.json cuts text into words in a way that graftfs does not know, "
                  "and a wrong guess gives wrong tokens; if llama.cpp has a name for it, give "
                  "that, as in `quantize: {{scheme: gguf-q8_0, pre: NAME}}`")
          .mended_by(further_step("quantize", "{scheme: gguf-q8_0, pre: NAME}"));
    if (model.loader && model.loader != Loader::LlamaCpp)
      diagnostics
          .report(code::kWrongLoader,
                  "does not load a folder that holds only GGUF; leave out `for`, or say llama.cpp")
          .concerning({*model.loader});
    if (gguf_of(model).is_projector())
      check_projector(model, diagnostics);
    else
      check_gguf(model, diagnostics);
  }

  Checkpoint to_transformers(Checkpoint model, Diagnostics& /*diagnostics*/) const override {
    refuse_scheme_for_projector(model);
    fail(
        "the model is GGUF, which takes only the schemes that start with gguf-; for another, give "
        "it a `base` (--base), which needs only the model's config.json and tokenizer");
  }

  bool has_config() const override { return false; }

  Checkpoint to_base(const Checkpoint& model, const Checkpoint& base, std::optional<Dtype> dtype,
                     Diagnostics& diagnostics) const override {
    return gguf_to_base(model, base, dtype, diagnostics);
  }

  Counterpart counterpart(const Checkpoint& model, const Checkpoint& other) const override {
    return gguf_counterpart(model, other);
  }

  void merge_adapter(Checkpoint& model, const Checkpoint& adapter, const AdapterMerge& merge,
                     Diagnostics& diagnostics) const override {
    merge_into_gguf(model, adapter, merge, diagnostics);
  }

  Checkpoint quantize(Checkpoint model, const SchemeEntry& scheme, const Node& arguments,
                      StepContext& context) const override {
    if (scheme.is_projector) {
      for (const char* key : {"group_size", "tensors", "skip", "imatrix", "types", "pre"})
        if (const Node* given = arguments.find(key))
          given->refuse("{} makes a projector, which takes no `{}`", scheme.name, key);
      return converted_to_projector(std::move(model), scheme, context);
    }
    for (const char* key : {"group_size", "tensors", "skip"})
      if (const Node* given = arguments.find(key))
        given->refuse(
            "{} chooses each tensor's type as llama-quantize does, so it takes no `{}`; "
            "`types: {{PATTERN: TYPE}}` overrules it",
            scheme.name, key);
    if (model.dialect == this) refuse_scheme_for_projector(model);
    const std::optional<Imatrix> imatrix = Imatrix::of_step(model, scheme, arguments, context);
    if (const Dialect* own = model.dialect; own != this)
      model = converted_for_llama_cpp(own->to_transformers(std::move(model), context), context);
    if (const Node* pre = arguments.find("pre"))
      gguf_of(model).keys.insert_or_assign(std::string(kPreTokenizerKey),
                                           GgufValue(GgufType::String, pre->text()));
    const Node* types = arguments.find("types");
    const GivenTypes given = types != nullptr ? given_types(model, *types, context) : GivenTypes();
    apply_mix(model, scheme, given, imatrix, context);
    return model;
  }

  Checkpoint repack(Checkpoint model, const Node& arguments, StepContext& context) const override {
    return repack_as_gguf(std::move(model), arguments, context);
  }

  void join_scales(Tensors& tensors, const std::string& name) const override {
    join_gguf_scales(tensors, name);
  }

  void split_scales(Tensors& tensors) const override { split_gguf_scales(tensors); }

  std::optional<LayerStack> find_stack(const Checkpoint& model, const ModelLayout& /*layout*/,
                                       const std::optional<std::string>& prefix) const override {
    if (prefix) fail("the layers of GGUF are its blocks, so it takes no `prefix`");
    const GgufModel& gguf = gguf_of(model);
    if (gguf.is_projector()) fail("`layers` does not work on a projector (mmproj)");
    const uint64_t count = gguf.count("block_count"), heads = gguf.count(kMtpBlocksKey);
    if (count <= heads || count > kMaxListedNumbers)
      fail("{} must give from 1 to {} layers", gguf.own_key("block_count"), kMaxListedNumbers);
    if (std::ranges::none_of(model.tensors,
                             [](const auto& entry) { return block_of(entry.first).has_value(); }))
      fail("the model has no blocks");
    return LayerStack{.prefixes = {std::string(kBlockPrefix)}, .declared_count = count - heads};
  }

  bool follow_layers(Checkpoint& model, const ModelLayout& /*layout*/, const LayerStack& /*stack*/,
                     const LayerOrder& order, Diagnostics& diagnostics) const override {
    GgufModel& gguf = gguf_of(model);
    const auto moves = moves_of_blocks(model.tensors, order);
    carry_listed_names(gguf, gguf, moves, diagnostics);
    carry_dropped_scales(gguf, gguf, moves);
    const bool could_run = !depth_fault(gguf);
    reorder_block_keys(model, {order.sources, order.old_count, gguf.count(kMtpBlocksKey)},
                       diagnostics);
    if (const auto fault = depth_fault(gguf); fault && could_run)
      diagnostics.add({code::kBrokenResult, *fault});
    if (gguf.family().empty() && find_period(gguf) == nullptr)
      diagnostics.report(code::kUnknownFamily,
                         "graftfs does not know the architecture '{:.100}', and guessed that "
                         "llama.cpp works nothing out from a layer's number, such as which have a "
                         "sliding window",
                         gguf.architecture());
    return true;
  }

  std::optional<uint64_t> hidden_size(const Checkpoint& model) const override {
    return gguf_of(model).count("embedding_length");
  }

  void check_donor(const Checkpoint& model, const Checkpoint& donor) const override {
    if (model.dialect != donor.dialect)
      fail(
          "only the {} is GGUF; make a view of the other with `quantize: gguf-...`, and use "
          "`view:NAME`",
          model.dialect == this ? "target" : "donor");
    if (const std::string own = gguf_of(model).architecture(),
        other = gguf_of(donor).architecture();
        own != other)
      fail("the donor's architecture is {:.100}, but the target's is {:.100}", other, own);
  }

  void before_graft(Checkpoint& model, const Checkpoint& donor, const Tensors& /*grafted*/,
                    const Names& settings, Diagnostics& diagnostics) const override {
    for (const std::string& key : settings) {
      const auto given = gguf_of(donor).keys.find(key);
      if (given == gguf_of(donor).keys.end())
        diagnostics.report(code::kStepNote, "the donor has no key {}", key);
      else if (gguf_of(model).keys.insert(*given).second)
        diagnostics.report(code::kStepNote, "filled {} from the donor's keys", key);
    }
  }

  Names scales_of(const Tensors& tensors, const std::string& weight) const override {
    return scale_endings(tensors, weight);
  }

  Names rivals_of(std::string_view weight) const override { return rival_names(weight); }

  void before_moves(Checkpoint& model, const Checkpoint& source, const std::vector<Renaming>& moves,
                    Diagnostics& diagnostics) const override {
    carry_block_keys(model, source, moves, diagnostics);
    carry_listed_names(gguf_of(model), gguf_of(source), moves, diagnostics);
    carry_dropped_scales(gguf_of(model), gguf_of(source), moves);
  }

  Json header(const Checkpoint& model) const override { return gguf_of(model).summary(); }

  bool fills_header(std::string_view file) const override {
    return is_tokenizer_file(file) || changes_answers(file) ||
           file.ends_with("processor_config.json") ||
           (contains(file, "-00001-of-") && file.ends_with(kGgufEnding));
  }

  std::optional<Metadata> edit_metadata(Checkpoint& model, const Node& metadata,
                                        StepContext& context) const override {
    edit_gguf_keys(metadata, gguf_of(model), context);
    return std::nullopt;
  }
};

}  // namespace

const Dialect& llama_cpp_dialect() {
  static const LlamaCppDialect dialect;
  return dialect;
}

}  // namespace graftfs
