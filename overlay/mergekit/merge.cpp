#include "overlay/mergekit/merge.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "base/text.h"
#include "overlay/mergekit/chat_template.h"
#include "overlay/mergekit/settings.h"
#include "overlay/model/layout/experts.h"
#include "overlay/model/layout/model_layout.h"
#include "overlay/model/merge/tokens.h"
#include "overlay/model/merge/unmergeable.h"
#include "overlay/recipe/keys.h"
#include "overlay/source/file_names.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// mergekit works on tensors as transformers holds them, with a layer's experts stacked. Angles and
// thresholds are therefore computed over the stack, however the experts are stored. A group names
// stored tensors of one shape and dtype that are merged as one. Most groups have one tensor.
using MergeGroup = std::vector<std::string>;

std::optional<std::string> stack_name(std::string_view name, const ModelLayout& layout) {
  if (!layout.has(Trait::StacksExperts) || !cut_at_expert(name)) return std::nullopt;
  const auto stacks = layout.names().stacks_in_memory(name);
  return stacks.empty() ? std::nullopt : std::optional(stacks.front().stack);
}

std::vector<MergeGroup> merge_groups(const Tensors& tensors, const ModelLayout& layout) {
  std::vector<MergeGroup> groups;
  std::map<std::tuple<std::string, Dtype, Shape>, MergeGroup> stacks;
  for (const auto& [name, tensor] : tensors) {
    const auto stack = stack_name(name, layout);
    if (stack && tensor.shape().size() == 2 && element_count(tensor.shape()) > 0)
      stacks[{*stack, tensor.dtype(), tensor.shape()}].push_back(name);
    else
      groups.push_back({name});
  }
  for (auto& [stack, group] : stacks)
    std::ranges::sort(groups.emplace_back(std::move(group)), natural_less);
  return groups;
}

// A filter sees an expert by its stack's name, and any other tensor by its name in memory. In a
// family that stacks no experts, mergekit may use the stored name, so that counts too.
FilterNames filter_names(std::string_view name, const ModelLayout& layout) {
  if (const auto stack = stack_name(name, layout)) return {*stack, *stack};
  const std::string in_memory = layout.names().in_memory(name).front();
  return {layout.has(Trait::StacksExperts) ? in_memory : std::string(name), in_memory};
}

// Joins a group's tensors into the one that mergekit sees.
Tensor stacked_as_one(const MergeGroup& group, const std::vector<Tensor>& parts) {
  if (parts.size() == 1) return parts.front();
  const auto first = cut_at_expert(group.front());
  const auto is_of_first = [&](const std::string& name) {
    return first && cut_at_expert(name).value_or(*first).number == first->number;
  };
  uint64_t per_expert = std::ranges::count_if(group, is_of_first);
  if (per_expert == 0 || parts.size() % per_expert != 0) per_expert = 1;
  const Shape& shape = parts.front().shape();
  return reshape(stack(parts), {parts.size() / per_expert, per_expert * shape[0], shape[1]});
}

std::vector<Tensor> unstacked(const MergeGroup& group, const Tensor& whole) {
  if (group.size() == 1) return {whole};
  const Shape& shape = whole.shape();
  const Tensor all = reshape(whole, {group.size(), shape[0] * shape[1] / group.size(), shape[2]});
  std::vector<Tensor> parts;
  parts.reserve(group.size());
  for (size_t i = 0; i < group.size(); ++i) parts.push_back(take(all, i));
  return parts;
}

// All that decides a merged tensor, apart from its inputs' values.
struct TensorRule {
  std::vector<size_t> models;
  MergeValues shared;
  std::vector<MergeValues> per_model;

  bool operator==(const TensorRule&) const = default;
};

class Merger {
 public:
  Merger(const Node& document, MergePool& pool, StepContext& context)
      : config_(parse_merge_config(document, context)), pool_(pool), context_(context) {
    for (const ModelReference& reference : config_.models)
      members_.emplace_back(reference, context);
    check_adapters();
    for (size_t i = 1; i < members_.size(); ++i) members_[i].check_fit(lead(), context);
    whole_numbers_.emplace(lead().layout, context);
  }

  Checkpoint merge() && {
    Checkpoint model = lead().model;
    std::erase_if(model.files, [](const auto& file) { return describes_training(file.first); });
    const TensorPlaces places(config_, members_, model, context_);
    if (config_.tokenizer)
      token_rows_.emplace(*config_.tokenizer, members_, pool_, model, context_);
    if (config_.chat_template)
      choose_chat_template(*config_.chat_template, members_, model, context_);

    // As in mergekit, a head that no model stores stays the embedding, whatever its filters say.
    const MergedTies tied(model, lead().layout, [&](const std::string& name) {
      return !std::ranges::all_of(members_,
                                  [&](const Member& member) { return member.borrows(name); });
    });
    for (const MergeGroup& group : merge_groups(model.tensors, lead().layout))
      merge_group(group, places, tied.ties, model.tensors);
    tied.settle(
        model, [&](const Ties::Group& group) { return stays_tied(group, model.tensors); },
        context_);
    for (const Member& member : members_) member.check_layers_are_whole(used_, lead());
    finish(model);
    return model;
  }

 private:
  const Member& lead() const { return members_.front(); }

  // Merging factors can be allowed, but only between adapters of one form.
  void check_adapters() {
    const Tensors& tensors = lead().model.tensors;
    const auto factor = std::ranges::find_if(
        tensors, [](const auto& each) { return is_adapter_factor(each.first); });
    const auto is_like_lead = [&](const Member& member) {
      return std::ranges::equal(tensors, member.model.tensors, [](auto& one, auto& other) {
        return one.first == other.first && one.second.shape() == other.second.shape();
      });
    };
    const auto adds_models = [](const MergeModule& module) {
      return std::ranges::any_of(module.slices, [](auto& each) { return each.sources.size() > 1; });
    };
    const bool has_factors =
        factor != tensors.end() && std::ranges::any_of(config_.modules, adds_models);
    if (const auto adapter = std::ranges::find_if(members_, &Member::is_adapter);
        adapter != members_.end() && !(has_factors && std::ranges::all_of(members_, is_like_lead)))
      adapter->reference.source.refuse(
          "{0} is an adapter; write it as BASE+{0}, or merge it into its base with a `lora` step",
          adapter->label);
    if (has_factors) report_adapter_factor(factor->first, context_);
  }

  // Returns the names that filters see, and marks the filters that match them as used.
  FilterNames filtered(const std::string& name) {
    FilterNames names = filter_names(name, lead().layout);
    std::erase_if(idle_filters_,
                  [&](const Node& filter) { return passes_filter(names, filter.text()); });
    return names;
  }

  TensorRule rule_for(const std::string& name, const TensorPlace& place) {
    const MergeSlice& slice = *place.slice;
    TensorRule rule;
    rule.shared = resolve_values(*config_.method, MergeParameter::Of::Merge,
                                 {&slice.settings, &place.module->settings, &config_.settings},
                                 filtered(name), place.depth);
    for (size_t i = 0; i < slice.sources.size(); ++i) {
      const SliceSource& source = slice.sources[i];
      rule.models.push_back(source.model);
      if (i == slice.base) continue;
      rule.per_model.push_back(with_context(members_[source.model].reference.label, [&] {
        return resolve_values(
            *config_.method, MergeParameter::Of::Model,
            {&source.settings, &slice.settings, &place.module->settings, &config_.settings},
            filtered(place.names[i]), place.depth);
      }));
    }
    return rule;
  }

  // Returns each source's tensor, or nothing if a source lacks a tensor that may be missing.
  std::vector<Tensor> find_inputs(const std::string& name, const Tensor& own,
                                  const TensorPlace& place, bool has_token_rows) {
    std::vector<Tensor> inputs;
    for (const SliceSource& source : place.slice->sources) {
      const Member& member = members_[source.model];
      const std::string &label = member.reference.label, &wanted = place.names[inputs.size()];
      const Tensor* found = member.find(wanted);
      if (found == nullptr && may_be_missing(lead().layout, name)) return {};
      if (found == nullptr)
        fail("{} has no tensor '{}'; `rename` or `graft` it in a view, and merge view:NAME", label,
             wanted);
      Shape shape = found->shape();
      if (has_token_rows && token_rows_ && !shape.empty() && shape[0] > 0)
        shape[0] = own.shape()[0];
      if (shape != own.shape())
        fail("its shape is {} in {} and {} in {}; {}", shape_text(own.shape()),
             lead().reference.label, shape_text(found->shape()), label,
             has_token_rows && !token_rows_ && shape.size() == own.shape().size() &&
                     std::equal(shape.begin() + 1, shape.end(), own.shape().begin() + 1)
                 ? "the vocabularies differ, so add `tokenizer_source` with `base`, `union` or the "
                   "model whose tokens to keep"
                 : "only models of one size can be merged");
      if (has_token_rows && !token_rows_ && source.model != 0 &&
          compared_.insert(source.model).second)
        check_same_tokens(lead().model, lead().label, member, name, member.reference.source.place(),
                          pool_.tokenizers, context_);
      inputs.push_back(*found);
      used_.insert(found);
    }
    return inputs;
  }

  // The config's dtype wins. Without one, mixed dtypes are promoted as in torch.
  Dtype working_dtype(const std::vector<Tensor>& inputs) const {
    const Dtype first = inputs.front().dtype();
    for (const Tensor& input : inputs)
      if (!is_plain_float(input.dtype()) && !(config_.dtype && input.dtype() == Dtype::F64))
        fail("a merge needs BF16, F16 or F32, not {}; `cast` it in a view",
             dtype_name(input.dtype()));
    const bool agree = std::ranges::count(inputs, first, &Tensor::dtype) == std::ssize(inputs);
    return config_.dtype.value_or(agree ? first : Dtype::F32);
  }

  Tensor in_out_dtype(const Tensor& tensor) const {
    const auto dtype = config_.out_dtype ? config_.out_dtype : config_.dtype;
    return dtype && is_plain_float(tensor.dtype()) ? cast_tensor(tensor, *dtype) : tensor;
  }

  // Returns each source's tensor in one dtype and vocabulary. If the tensor is not merged, this
  // gives `own` its final value and returns nothing.
  std::vector<Tensor> prepare(const std::string& name, Tensor& own, const TensorPlace& place) {
    const bool has_token_rows = has_row_for_each_token(lead(), name, own);
    std::vector<Tensor> tensors = find_inputs(name, own, place, has_token_rows);
    if (tensors.empty()) {
      context_.leave_alone(name,
                           "not every model has it, so it is that of " + lead().reference.label);
      const MergeSlice alone{place.slice->place, {{place.slice->place, 0}}};
      tensors = {own};
      if (has_token_rows && token_rows_)
        token_rows_->align({place.module, &alone, 0, {name}}, tensors);
      own = in_out_dtype(tensors[0]);
      return {};
    }
    if (holds_whole_numbers(own.dtype()) || element_count(own.shape()) == 0) {
      if (tensors.size() > 1) context_.leave_alone(name, "it holds no floating-point values");
      const Tensor& kept = tensors[place.slice->base.value_or(0)];
      for (size_t i = 0; i < tensors.size(); ++i)
        whole_numbers_->compare(name, kept, &tensors[i],
                                members_[place.slice->sources[i].model].label);
      own = in_out_dtype(kept);
      return {};
    }
    const Dtype dtype = working_dtype(tensors);
    for (Tensor& tensor : tensors) tensor = cast_tensor(tensor, dtype);
    if (has_token_rows && token_rows_) token_rows_->align(place, tensors);
    return tensors;
  }

  Tensor apply_method(const std::string& name, const std::vector<Tensor>& tensors,
                      const TensorPlace& place, const Ties& ties) {
    TensorRule rule = rule_for(name, place);
    // Tensors that every model ties draw the same random numbers, so that they can stay tied.
    const Ties::Group* group = ties.group_of(name);
    const auto ties_it = [&](size_t model) { return members_[model].ties(name); };
    const bool is_tied = group != nullptr && std::ranges::all_of(rule.models, ties_it);
    if (is_tied) tied_rules_.emplace(name, rule);
    const Digest stream = Hasher()
                              .add(static_cast<uint64_t>(config_.seed))
                              .add(is_tied ? group->front() : name)
                              .finish();
    MergeInputs inputs{{tensors[0].dtype()},
                       tensors[0].shape(),
                       std::move(rule.shared),
                       std::move(rule.per_model),
                       stream,
                       pool_.reductions};
    for (size_t i = 0; i < tensors.size(); ++i)
      (i == place.slice->base ? inputs.tensors.base : inputs.tensors.models.emplace_back()) =
          tensors[i].data();
    return {inputs.tensors.dtype, inputs.shape, config_.method->merge(inputs)};
  }

  void merge_group(const MergeGroup& all, const TensorPlaces& places, const Ties& ties,
                   Tensors& tensors) {
    MergeGroup group;
    std::vector<std::vector<Tensor>> parts;  // By source, and then by name.
    for (const std::string& name : all) {
      const std::vector<Tensor> inputs =
          with_context(name, [&] { return prepare(name, tensors.at(name), places.find(name)); });
      if (inputs.empty()) continue;
      group.push_back(name);
      parts.resize(inputs.size());
      for (size_t i = 0; i < inputs.size(); ++i) parts[i].push_back(inputs[i]);
    }
    if (group.empty()) return;
    const std::string& name = group.front();
    const std::vector<Tensor> results = with_context(name, [&] {
      std::vector<Tensor> wholes;
      wholes.reserve(parts.size());
      for (const std::vector<Tensor>& source : parts)
        wholes.push_back(stacked_as_one(group, source));
      const Tensor merged = apply_method(name, wholes, places.find(name), ties);
      // A result that equals an input reuses its tensors, so that their shard can be served whole.
      const auto same = std::ranges::find(wholes, merged.data(), &Tensor::data);
      return same != wholes.end() ? parts[same - wholes.begin()] : unstacked(group, merged);
    });
    for (size_t i = 0; i < group.size(); ++i) tensors.at(group[i]) = in_out_dtype(results[i]);
  }

  bool stays_tied(const Ties::Group& group, const Tensors& tensors) const {
    std::vector<const TensorRule*> rules;
    for (const std::string& name : group)
      if (tensors.contains(name))
        rules.push_back(tied_rules_.contains(name) ? &tied_rules_.at(name) : nullptr);
    return rules.size() < 2 || std::ranges::all_of(rules, [&](const TensorRule* rule) {
             return rule != nullptr && *rule == *rules.front();
           });
  }

  void finish(Checkpoint& model) {
    if (const auto dtype = config_.out_dtype ? config_.out_dtype : config_.dtype;
        dtype && model.files.contains(kConfigFile))
      declare_dtype(model, config_dtype_name(*dtype), true);
    for (const Node& filter : idle_filters_)
      context_
          .report(code::kNoEffect, "the filter '{}' is part of no merged tensor's name",
                  filter.text())
          .at(filter.place());
    context_.report(code::kStepNote, "{} of {}, with the config of {}", config_.method->name,
                    count_of(members_.size(), "model"), lead().reference.label);
  }

  const MergeConfig config_;
  std::vector<Node> idle_filters_ = config_.filters;
  MergePool& pool_;
  StepContext& context_;
  Members members_;
  std::optional<TokenRows> token_rows_;
  std::optional<WholeNumbers> whole_numbers_;
  std::set<size_t> compared_;               // The members whose tokens have been checked.
  std::unordered_set<const Tensor*> used_;  // The members' tensors that were merged.
  std::map<std::string, TensorRule> tied_rules_;
};

}  // namespace

Checkpoint merge_models(const Node& document, MergePool& pool, StepContext& context) {
  return Merger(document, pool, context).merge();
}

}  // namespace graftfs
