#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "overlay/model/layout/ties.h"
#include "overlay/model/lora/merge_target.h"
#include "overlay/model/names.h"
#include "overlay/model/tokenizer.h"
#include "overlay/recipe/selection.h"
#include "overlay/steps/step.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// A tensor of the adapter that takes the place of the model's.
struct SavedTensor {
  NamedTensor saved;
  bool in_module_to_save;
};

using SavedTensors = std::map<std::string, SavedTensor>;  // By stored name.

constexpr const char* kAdapterTokenizer = R"({from: ADAPTER, keep: ["token*", "chat_template*"]})";

// Whether the tensor is an embedding, an output head, or the bias of one.
bool has_token_rows(const ModelLayout& layout, std::string_view name) {
  const std::string weight = std::string(parent_of(name)) + ".weight";
  return layout.is(weight, Mark::InputEmbedding) || layout.is_output_head(weight);
}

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
                    SavedTensor{tensor, adapter.options.saves(module.path)});
  return saved;
}

// An embedding or a head may change its number of rows. Returns whether one of them was replaced.
bool replace_saved_tensors(Tensors& tensors, const ModelLayout& layout, const SavedTensors& saved,
                           const LoraOptions& options, StepContext& context) {
  size_t replaced = 0;
  bool has_tokens = false;
  for (const auto& entry : saved) {
    const std::string& name = entry.first;
    const NamedTensor& own = entry.second.saved;
    if (!tensors.contains(name) && options.adds_task_head && entry.second.in_module_to_save) {
      add_tensor(tensors, name, own.tensor);
      context.report(code::kStepNote, "added {}; the config must name its task's class", name);
      continue;
    }
    Tensor& tensor = adapter_target(tensors, name, own);
    const bool by_token = has_token_rows(layout, name);
    tensor = with_context(name, [&] {
      require_fit(tensor, own, by_token);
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
                       StepContext& context) {
  const Tensors::value_type *resized = nullptr, *behind = nullptr;
  for (const auto& entry : before) {
    if (!layout.spans_vocabulary(entry)) continue;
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

// Takes the adapter's tokenizer if it trained tokens, or else warns where its chat template
// differs.
void follow_tokenizer(Checkpoint& model, const Checkpoint& adapter, bool trained_tokens,
                      StepContext& context) {
  if (!trained_tokens) {
    if (const std::string own = chat_template_of(adapter);
        !own.empty() && own != chat_template_of(model))
      context
          .report(code::kTokenizersDiffer,
                  "the adapter was saved with another chat template than the model's; take it and "
                  "the tokenizer with `files: {}`",
                  kAdapterTokenizer)
          .mended_by(further_step("files", kAdapterTokenizer));
    return;
  }
  // Only the source's own files give way. A file that an earlier step chose stays.
  const auto give_up = [&](const std::string& name) {
    const auto old = model.files.find(name);
    if (old != model.files.end() && model.stored && old->second.folder == model.stored->folder)
      model.files.erase(old);
  };
  // Loaders prefer these files to the older forms that the adapter may have.
  if (!chat_template_of(adapter).empty()) give_up("chat_template.jinja");
  if (adapter.files.contains("added_tokens.json") && adapter.files.contains("tokenizer.model"))
    give_up("tokenizer.json");
  size_t taken = 0;
  for (const auto& [name, file] : adapter.files) {
    if (!is_tokenizer_file(name)) continue;
    give_up(name);
    taken += model.files.emplace(name, file).second ? 1 : 0;
  }
  if (taken > 0)
    context.report(code::kStepNote, "took {} of the adapter's tokenizer", count_of(taken, "file"));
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

void untie_if_changed(Checkpoint& model, const ModelLayout& layout, const Ties& ties,
                      const LoraAdapter& adapter, const std::vector<LoraTarget>& targets,
                      SavedTensors& saved, StepContext& context) {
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

Checkpoint apply_lora(Checkpoint model, const Node& arguments, StepContext& context) {
  const double strength = arguments.at("scale").number();
  const ModelLayout layout(model);
  const Checkpoint source =
      context.load(arguments.at("from"), {.kind = LoadRequest::Kind::Adapter});
  LoraAdapter adapter(source, layout);
  if (const Node* rename = arguments.find("rename"))
    rename_adapter_modules(adapter, *rename, context);

  const Tensors before = model.tensors;
  const Ties ties(before, layout, adapted_head(adapter, layout));
  const NameIndex index(before, ties.unstored(before), layout, {Naming::Memory, Naming::Mlx});
  const std::vector<LoraTarget> targets = find_targets(adapter, index);
  SavedTensors saved = saved_tensors(adapter, index);
  untie_if_changed(model, layout, ties, adapter, targets, saved, context);

  bool trained_tokens =
      replace_saved_tensors(model.tensors, layout, saved, adapter.options, context);
  trained_tokens |= replace_token_rows(model.tensors, adapter, index, ties);
  follow_vocabulary(before, model, layout, context);
  follow_tokenizer(model, source, trained_tokens, context);

  TargetMerger merger(model.tensors, layout, adapter, targets);
  for (const LoraTarget& target : targets)
    merger.merge(target, to_f32(adapter.options.scale_of(target.setting) * strength, arguments));
  context.report(code::kStepNote, "merged {} into {}", adapter.options.dora ? "DoRA" : "LoRA",
                 count_of(targets.size(), "weight"));
  return model;
}

}  // namespace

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
