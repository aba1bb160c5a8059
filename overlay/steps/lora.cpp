#include "overlay/steps/lora.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "overlay/dialect/adapter_files.h"
#include "overlay/dialect/dialect.h"
#include "overlay/dialect/task_head.h"
#include "overlay/format/format.h"
#include "overlay/model/layout/ties.h"
#include "overlay/model/lora/merge_target.h"
#include "overlay/model/lora/own_adapters.h"
#include "overlay/model/names.h"
#include "overlay/recipe/selection.h"
#include "overlay/source/file_names.h"
#include "overlay/steps/step.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// A tensor of the adapter that takes the place of the model's.
struct SavedTensor {
  NamedTensor saved;
  bool in_module_to_save, in_task_head;
};

using SavedTensors = std::map<std::string, SavedTensor>;  // By stored name.

// PEFT loads a saved tensor into the model's own, so the model's dtype holds.
Tensor in_dtype_of(const Tensor& original, const NamedTensor& saved) {
  if (saved.tensor.dtype() == original.dtype()) return saved.tensor;
  if (!is_plain_float(saved.tensor.dtype()) || !is_plain_float(original.dtype()))
    fail("it is {}, but the adapter's '{}' is {}", dtype_name(original.dtype()), saved.name,
         dtype_name(saved.tensor.dtype()));
  return cast_tensor(saved.tensor, original.dtype());
}

void require_fit(const Tensor& original, const NamedTensor& saved, bool any_rows) {
  Shape shape = saved.tensor.shape();
  if (any_rows && !shape.empty() && !original.shape().empty()) shape[0] = original.shape()[0];
  if (shape != original.shape())
    fail("it is {}, but the adapter's '{}' is {}; is it an adapter for this model?",
         shape_text(original.shape()), saved.name, shape_text(saved.tensor.shape()));
}

// Tokens past the end extend the table, if they leave no gap.
Tensor with_token_rows(const Tensor& table, const NamedTensor& saved,
                       const std::vector<uint64_t>& tokens) {
  require_fit(table, saved, true);
  if (table.shape().size() != 2 || saved.tensor.shape()[0] != tokens.size())
    fail("the adapter's '{}' is {}, but trainable_token_indices lists {}", saved.name,
         shape_text(saved.tensor.shape()), count_of(tokens.size(), "token"));
  const Tensor rows = in_dtype_of(table, saved);
  std::map<uint64_t, uint64_t> places;
  for (size_t place = 0; place < tokens.size(); ++place) places[tokens[place]] = place;

  const uint64_t size = table.shape()[0];
  std::vector<Tensor> runs;
  uint64_t next = 0;
  for (const auto& [token, place] : places) {
    if (token > std::max(next, size))
      fail("it has {} rows, but the adapter trains token {}; `resize` it first", size, token);
    if (token > next) runs.push_back(cut(table, 0, next, token - next));
    runs.push_back(cut(rows, 0, place, 1));
    next = token + 1;
  }
  if (next < size) runs.push_back(cut(table, 0, next, size - next));
  return concatenate(runs, 0);
}

SavedTensors saved_tensors(const LoraAdapter& adapter, const NameIndex& index) {
  SavedTensors saved;
  for (const auto& [path, module] : adapter.modules)
    for (const auto& [parameter, tensor] : module.replacements)
      saved.emplace(index.whole(fmt::format("{}.{}", path, parameter)),
                    SavedTensor{tensor, adapter.options.saves(module.path),
                                is_in_task_head(adapter, module)});
  return saved;
}

// An embedding or a head may change its number of rows. Returns whether one of them was replaced.
bool replace_saved_tensors(Tensors& tensors, const ModelLayout& layout, const SavedTensors& saved,
                           Diagnostics& context) {
  size_t replaced = 0;
  bool has_tokens = false;
  for (const auto& entry : saved) {
    const std::string& name = entry.first;
    const NamedTensor& own = entry.second.saved;
    if (!tensors.contains(name) && entry.second.in_task_head) {
      add_tensor(tensors, name, own.tensor);
      continue;
    }
    Tensor& tensor = adapter_target(tensors, name, own);
    const bool by_token = has_token_rows(layout, name);
    tensor = with_context(name, [&] {
      require_fit(tensor, own,
                  by_token || (entry.second.in_task_head && is_of_any_task_head(name)));
      return in_dtype_of(tensor, own);
    });
    has_tokens |= by_token;
    ++replaced;
  }
  if (replaced > 0) context.report(code::kStepNote, "replaced {}", count_of(replaced, "tensor"));
  return has_tokens;
}

bool replace_token_rows(Tensors& tensors, const LoraAdapter& adapter, const NameIndex& index,
                        const Ties& ties) {
  std::set<std::string> done;
  std::vector<std::pair<std::string, const NamedTensor*>> unlisted;
  for (const auto& [path, module] : adapter.modules) {
    if (!module.token_rows) continue;
    const NamedTensor& rows = *module.token_rows;
    const std::string own = index.whole(path + ".weight");
    const std::vector<uint64_t> tokens = adapter.options.trained_tokens(module.path);
    if (tokens.empty()) {
      unlisted.emplace_back(own, &rows);
      continue;
    }
    // PEFT gives the same rows to whatever is tied to the module.
    const Ties::Group* group = ties.are_on() ? ties.group_of(own) : nullptr;
    for (const std::string& name : group != nullptr ? *group : Ties::Group{own}) {
      if (!done.insert(name).second || (group != nullptr && !tensors.contains(name))) continue;
      Tensor& table = adapter_target(tensors, name, rows);
      table = with_context(name, [&] { return with_token_rows(table, rows, tokens); });
    }
  }
  for (const auto& [name, rows] : unlisted)
    if (!done.contains(name))
      fail(
          "the adapter's '{}' would be unused, since trainable_token_indices lists no tokens for "
          "it",
          rows->name);
  return !done.empty();
}

// Sets `vocab_size` if the adapter changed it. Throws unless every embedding and head followed.
void follow_vocabulary(const Tensors& before, Checkpoint& model, const ModelLayout& layout,
                       bool drops_head, Diagnostics& context) {
  const Tensors::value_type *resized = nullptr, *behind = nullptr;
  for (const auto& entry : before) {
    if (!layout.spans_vocabulary(entry) || (drops_head && layout.is_output_head(entry.first)))
      continue;
    const auto& now = *model.tensors.find(entry.first);
    (layout.spans_vocabulary(now) ? behind : resized) = &now;
  }
  if (resized == nullptr) return;
  const uint64_t size = resized->second.shape()[0];
  if (behind != nullptr)
    fail("the adapter gives {} {} rows, but has none for {}; `resize` both first", resized->first,
         size, behind->first);
  set_vocabulary_size(model, size, context);
}

// Returns the name of the output head that the adapter changes, or "".
std::string adapted_head(const LoraAdapter& adapter, const ModelLayout& layout) {
  for (const auto& [path, module] : adapter.modules)
    if (layout.is_output_head(path + ".weight")) return path + ".weight";
  return {};
}

// Whether the adapter changes one of several tensors that the model ties together. A saved tensor
// that PEFT would load into their shared storage becomes the replacement of all.
bool breaks_ties(const Checkpoint& model, const ModelLayout& layout, const Ties& ties,
                 const std::set<std::string>& merged, SavedTensors& saved, bool keeps_tie) {
  const auto is_changed = [&](const std::string& name) {
    return name.ends_with(".weight") && (merged.contains(name) || saved.contains(name));
  };
  if (std::ranges::none_of(ties.groups(), [&](const Ties::Group& group) {
        return group.size() > 1 && std::ranges::any_of(group, is_changed);
      }))
    return false;

  // Without the tie flag, a model of an unknown class may still be tied. With the flag off, an
  // encoder and a decoder may still share their embedding.
  const std::vector<std::string> unstored = ties.unstored(model.tensors);
  if (ties.are_declared() && !ties.are_on() && (unstored.empty() || !layout.is_described()))
    return false;
  if (layout.config().empty() && std::ranges::none_of(unstored, is_changed)) return false;

  for (const Ties::Group& group : ties.groups()) {
    const auto shares = [&](const std::string& name) {
      return ties.are_on() || !ties.are_declared() || !layout.is_output_head(name);
    };
    if (!ties.are_on() && unstored.empty()) break;
    for (const std::string& from : group) {
      // A module to save is a copy with storage of its own, unless the adapter keeps the tie.
      const auto found = saved.find(from);
      if (found == saved.end() || !shares(from) || (found->second.in_module_to_save && !keeps_tie))
        continue;
      for (const std::string& to : group)
        if (shares(to)) saved.emplace(to, found->second);
    }
  }
  return true;
}

void rename_adapter_modules(LoraAdapter& adapter, const Node& mapping, StepContext& context) {
  // Modules stand in as tensors, so that patterns match and complain as in every other step.
  Tensors paths;
  for (const auto& [path, module] : adapter.modules)
    paths.emplace(path, module.any_tensor().tensor);
  decltype(adapter.modules) renamed;
  for (const auto& [from, to] : map_names(paths, mapping, context))
    if (!renamed.emplace(to, std::move(adapter.modules.extract(from).mapped())).second)
      mapping.refuse("two modules of the adapter would be called '{}'", to);
  adapter.modules.merge(renamed);
  if (!renamed.empty())
    mapping.refuse("two modules of the adapter would be called '{}'", renamed.begin()->first);
}

// A GGUF has only the language model.
void drop_tower_modules(LoraAdapter& adapter, const ModelLayout& layout, Diagnostics& context) {
  const size_t count = std::erase_if(adapter.modules, [&](const auto& module) {
    return layout.is(module.first + ".weight", Mark::Tower);
  });
  if (adapter.modules.empty())
    fail("the adapter changes only a vision or audio tower, which the model does not have");
  if (count > 0)
    context.report(code::kUnmergedWeights,
                   "left out {} of the adapter for vision and audio, which the model does not "
                   "have; text is not affected, but an mmproj file stays without the adapter",
                   count_of(count, "module"));
}

void untie_if_changed(Checkpoint& model, const ModelLayout& layout, const Ties& ties,
                      const LoraAdapter& adapter, const std::vector<LoraTarget>& targets,
                      SavedTensors& saved, Diagnostics& context) {
  std::set<std::string> merged;
  for (const LoraTarget& target : targets)
    for (const StoredRows& run : target.stored) merged.insert(run.tensors.front());
  const bool guessed = !ties.unstored(model.tensors).empty();
  if (!breaks_ties(model, layout, ties, merged, saved, adapter.options.keeps_tie)) return;
  untie(model, ties, layout, context);
  context.report(code::kStepNote,
                 "untied the output head from the embedding, since the adapter changes one");
  if (guessed) layout.report_guess("the tied head is " + ties.groups().front().back(), context);
}

void report_zero_scale(const LoraAdapter& adapter, const std::vector<LoraTarget>& targets,
                       Diagnostics& context) {
  const auto is_idle = [&](const LoraTarget& target) {
    return adapter.options.alpha.of(target.setting) == 0;
  };
  if (const auto first = std::ranges::find_if(targets, is_idle); first != targets.end())
    context.report(code::kZeroScale,
                   "{}: {} is 0 for {}, such as '{}', so their factors would change nothing; set "
                   "it to the value that the adapter was trained with",
                   kAdapterConfigFile,
                   adapter.from_mlx ? "lora_parameters.scale" : "lora_alpha or alpha_pattern",
                   count_of(std::ranges::count_if(targets, is_idle), "module"), first->setting);
}

// `scale` is the user's factor for the adapter's own.
void merge_adapter(Checkpoint& model, const ModelLayout& layout, LoraAdapter& adapter,
                   const Checkpoint& source, const Node& scale, Diagnostics& context) {
  const double strength = scale.number();
  const bool has_task_head = count_task_labels(adapter).has_value();
  unwrap_task_modules(adapter, layout);
  const Tensors before = model.tensors;
  const Ties ties(before, layout, adapted_head(adapter, layout));
  const NameIndex index(before, ties.unstored(before), layout, {Naming::Memory, Naming::Mlx});
  const std::vector<LoraTarget> targets = find_targets(adapter, index);
  if (strength != 0) report_zero_scale(adapter, targets, context);
  SavedTensors saved = saved_tensors(adapter, index);
  // A task's class has no output head.
  if (!has_task_head || layout.is_encoder_decoder())
    untie_if_changed(model, layout, ties, adapter, targets, saved, context);

  bool trained_tokens = replace_saved_tensors(model.tensors, layout, saved, context);
  trained_tokens |= replace_token_rows(model.tensors, adapter, index, ties);
  follow_vocabulary(before, model, layout, has_task_head, context);
  take_adapter_files(model, source, trained_tokens, has_task_head, context);

  TargetMerger merger(model.tensors, layout, adapter, targets);
  for (const LoraTarget& target : targets)
    merger.merge(target, to_f32(adapter.options.scale_of(target.setting) * strength, scale));
  context.report(code::kStepNote, "merged {} into {}", adapter.options.dora ? "DoRA" : "LoRA",
                 count_of(targets.size(), "weight"));
  follow_task_head(model, adapter, source, context);
}

// Settles what becomes of the model's own adapters. Returns false if `source` is merged already.
bool choose_adapter(Checkpoint& model, const Checkpoint& source, const Node& arguments,
                    Diagnostics& context) {
  const std::vector<OwnAdapter> own = own_adapters(model);
  AdapterHistory& history = model.adapters;
  if (own.empty() && !history.merged_unasked && history.held.empty()) return true;
  const std::optional<Digest> identity = adapter_identity(source);
  if (std::ranges::count(history.held, identity) > 0) {
    context.report(arguments.at("scale").number() == 1 ? code::kStepNote : code::kUnmergedAdapter,
                   "the checkpoint holds this adapter, so it is merged already, at its own scale");
    return false;
  }
  if (history.merged_unasked) {
    const bool is_same = identity == history.merged_unasked;
    if (!is_same || arguments.at("scale").number() != 1)
      context.report(code::kUnmergedAdapter,
                     "an earlier step merged the whole adapter that lies beside the weights; put "
                     "the `lora` steps first");
    if (is_same) return false;
  }
  for (const OwnAdapter& adapter : own) {
    if (model.files.at(adapter.weights).open(adapter.weights)->traits().digest == identity) {
      forget_adapter(model, adapter);
      history.is_chosen = true;
    } else if (adapter.is_loaded()) {
      history.unfit.emplace(adapter.folder, "`lora` names another, perhaps in its place");
    }
  }
  return true;
}

Checkpoint apply_lora(Checkpoint model, const Node& arguments, StepContext& context) {
  const Checkpoint source =
      context.load(arguments.at("from"), {.kind = LoadRequest::Kind::Adapter});
  if (!choose_adapter(model, source, arguments, context)) return model;
  const Dialect& dialect = *model.dialect;
  const auto merge = [&](Checkpoint& named, const Checkpoint& given) {
    const ModelLayout layout(named);
    LoraAdapter adapter(given, layout);
    if (const Node* rename = arguments.find("rename"))
      rename_adapter_modules(adapter, *rename, context);
    if (!dialect.has_config()) drop_tower_modules(adapter, layout, context);
    merge_adapter(named, layout, adapter, given, arguments.at("scale"), context);
  };
  dialect.merge_adapter(model, source, merge, context);
  return model;
}

}  // namespace

void merge_whole_adapter(Checkpoint& model, const Checkpoint& source, Diagnostics& diagnostics) {
  const ModelLayout layout(model);
  LoraAdapter adapter(source, layout);
  merge_adapter(model, layout, adapter, source,
                Node::of_plain("1", std::string(kAdapterConfigFile)), diagnostics);
}

void merge_loaded_adapter(Checkpoint& model, Diagnostics& diagnostics) {
  for (const OwnAdapter& own : own_adapters(model)) {
    if (!own.is_loaded() || model.adapters.unfit.contains(own.folder)) continue;
    try {
      if (value_at(model.try_read_json(), "has_lora_adapter") == true)
        fail("the model turns it on only for some inputs");
      Diagnostics found;
      Checkpoint source = CheckpointReader(1, false).read(
          {model.stored->folder}, {.kind = LoadRequest::Kind::Adapter}, found);
      source.files = model.files;  // A step may have edited its config.
      Checkpoint merged = model;
      found.report(code::kStepNote,
                   "transformers loads the adapter beside the weights, so it is merged first");
      merge_whole_adapter(merged, source, found);
      forget_adapter(merged, own);
      merged.adapters.merged_unasked = adapter_identity(source);
      model = std::move(merged);
      diagnostics.add(found);
    } catch (const OutOfDescriptors&) {
      throw;
    } catch (const Error& error) {
      model.adapters.unfit[own.folder] = fmt::format("merging it failed ({})", error.what());
    }
  }
}

Step lora_step() {
  return {"lora",
          "Merges a PEFT or mlx-lm adapter",
          "{from: ./adapter, scale: 0.5}",
          Step::Form::KeysOrShort,
          {{"from", Takes::Source, kRequired, "the adapter"},
           {"scale", Takes::Number, "1", "a factor for lora_alpha"},
           {"rename", Takes::Renames, kOptional, "maps the adapter's module paths to the model's"}},
          apply_lora};
}

}  // namespace graftfs
