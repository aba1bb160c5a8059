// The `types` of a `quantize` step: a type for each pattern, or a GGUF whose types to copy.

#include <re2/re2.h>

#include <algorithm>

#include "base/text.h"
#include "codec/gguf.h"
#include "overlay/dialect/dialect.h"
#include "overlay/dialect/gguf/companions.h"
#include "overlay/dialect/gguf/mix.h"
#include "overlay/recipe/keys.h"
#include "overlay/recipe/variables.h"
#include "overlay/suggestion.h"

namespace graftfs {
namespace {

Dtype ggml_type_named(const Node& name) {
  const std::string text = lower_case(name.text());
  if (const auto dtype = float_dtype_named(text)) return *dtype;
  for (const auto& [number, dtype] : kGgmlTypes)
    if (lower_case(dtype_name(dtype)) == text) return dtype;
  Names known;
  for (const Dtype dtype : mixable_types()) known.push_back(lower_case(dtype_name(dtype)));
  name.refuse("types: '{:.100}' is no type of a tensor{}", text,
              suggestion(text, {known.begin(), known.end()}));
}

// llama-quantize searches for an expression anywhere in a name.
std::string hint_at_whole_names(const Tensors& tensors, std::string text) {
  if (text.starts_with("re:")) text.erase(0, 3);
  const RE2 expression(text, RE2::Quiet);
  if (std::ranges::none_of(tensors, [&](const auto& entry) {
        return expression.ok() && RE2::PartialMatch(entry.first, expression);
      }))
    return {};
  static const RE2 plain(R"([\w.]+)");
  const std::string starred = "*" + text + "*";
  const bool is_plain_text =
      RE2::FullMatch(text, plain) &&
      std::ranges::any_of(tensors, [&](const auto& entry) { return contains(entry.first, text); });
  return fmt::format(
      "a pattern matches a whole name, and `re:` starts an expression, so write '{}'",
      is_plain_text ? starred : fmt::format("re:.*({}).*", text));
}

std::string hint_at_gguf_names(const Checkpoint& model, std::string_view text) {
  for (const char* part : {"layer", "tensors"}) {
    for (const auto& [module, targets] : value_at(gguf_of(model).family(), part).items()) {
      if (!targets.is_string() || !contains(text, leaf_of(module))) continue;
      const auto& words = targets.get_ref<const std::string&>();
      const std::string kind = words.substr(0, words.find_first_of(" .,"));
      for (const auto& [name, tensor] : model.tensors)
        if (leaf_of(module_of(name)) == kind && may_have_blocks(name, tensor))
          return fmt::format("`types` takes GGUF's names, in which {} is '{}{}.weight'",
                             leaf_of(module), block_of(name) ? "blk.*." : "", kind);
    }
  }
  return {};
}

TypesByName types_by_pattern(const Checkpoint& model, const Node& types, StepContext& context) {
  std::vector<Node> patterns;
  std::vector<Dtype> dtypes;
  for (const auto& [pattern, type] : types.entries()) {
    const Dtype dtype = ggml_type_named(type);
    // The head's name stands for a tied embedding, unless that is named too.
    const bool is_tied_head = pattern.text() == kGgufHead && !model.tensors.contains(kGgufHead);
    if (const Node* own = types.find(kGgufEmbedding); is_tied_head && own != nullptr) {
      if (ggml_type_named(*own) != dtype)
        context
            .report(code::kNoEffect,
                    "types: '{}' changes nothing, since the head is tied and has the type of {}",
                    kGgufHead, kGgufEmbedding)
            .at(pattern.place());
      continue;
    }
    patterns.push_back(is_tied_head ? pattern.with_text(std::string(kGgufEmbedding)) : pattern);
    dtypes.push_back(dtype);
  }
  const auto hint = [&](const std::string& text) {
    const std::string whole = hint_at_whole_names(model.tensors, text);
    return whole.empty() ? hint_at_gguf_names(model, text) : whole;
  };

  const Node list = Node::of_list(patterns, types.place());
  TypesByName given;
  std::vector<bool> decides(patterns.size());
  for (const Match& match : match_tensors(model.tensors, list, context, hint)) {
    const Tensor& tensor = model.tensors.at(match.name);
    const bool is_free = may_have_blocks(match.name, tensor);
    if (is_free) given.emplace(match.name, dtypes[match.pattern]);
    if (is_free || tensor.dtype() == dtypes[match.pattern]) decides[match.pattern] = true;
  }
  const std::vector<Pattern> compiled = patterns_of(list);
  for (size_t i = 0; i < patterns.size() && !context.optional; ++i) {
    if (decides[i]) continue;
    const auto first = std::ranges::find_if(
        model.tensors, [&](const auto& entry) { return compiled[i].matches(entry.first); });
    if (first == model.tensors.end()) continue;
    context
        .report(code::kNoEffect, "types: '{}' changes nothing, since {} {}", patterns[i].text(),
                first->first,
                given.contains(first->first) ? "matches an earlier pattern, and the first wins"
                                             : "is among the tensors that no mix quantizes")
        .at(patterns[i].place());
  }
  return given;
}

// A fine-tune may have more tokens than its base.
bool has_like_shape(std::string_view name, const Tensor& own, const Tensor& other) {
  if (name == kGgufHead || name.ends_with(kGgufEmbedding))
    return !other.shape().empty() && own.shape().back() == other.shape().back();
  return own.shape() == other.shape();
}

void require_same_model(const Checkpoint& model, const Checkpoint& other) {
  if (other.dialect != model.dialect) fail("it is not GGUF, so it has no types to copy");
  const GgufModel &own = gguf_of(model), &theirs = gguf_of(other);
  if (own.architecture() != theirs.architecture())
    fail("it is another model: its architecture is {:.100}, and not {:.100}", theirs.architecture(),
         own.architecture());
  if (own.layers() != theirs.layers())
    fail("it is another model: it has {}, and not {}", count_of(theirs.layers(), "layer"),
         own.layers());
  for (const auto& [name, tensor] : model.tensors)
    if (const auto found = other.tensors.find(name); found != other.tensors.end() &&
                                                     may_have_blocks(name, tensor) &&
                                                     !has_like_shape(name, tensor, found->second))
      fail("it is another model: its {} has the shape {}, and not {}", name,
           shape_text(found->second.shape()), shape_text(tensor.shape()));
}

GivenTypes types_of_other(const Checkpoint& model, const Checkpoint& other,
                          Diagnostics& diagnostics) {
  require_same_model(model, other);
  GivenTypes given;
  Names lacking;
  for (const auto& [name, tensor] : model.tensors) {
    if (!may_have_blocks(name, tensor)) continue;
    // Only one of the two may tie its head, or fuse some weights.
    Names counterparts = rival_names(name);
    counterparts.emplace(counterparts.begin(),
                         name == gguf_head(model.tensors) ? gguf_head(other.tensors) : name);
    const auto found = std::ranges::find_if(
        counterparts, [&](const std::string& each) { return other.tensors.contains(each); });
    if (found == counterparts.end())
      lacking.push_back(name);
    else
      given.types.emplace(name, other.tensors.at(*found).dtype());
  }
  if (!lacking.empty())
    diagnostics.report(code::kStepNote, "the mix chose for {} that `types` lacks, such as {}",
                       count_of(lacking.size(), "tensor"), lacking.front());
  if (const Json type = gguf_scalar(gguf_of(other).keys, kFileTypeKey);
      type.is_number_integer() && type >= 0 && type <= UINT32_MAX)
    given.file_type = type.get<uint32_t>();
  return given;
}

}  // namespace

GivenTypes given_types(const Checkpoint& model, const Node& types, StepContext& context) {
  static const RE2 as_for_llama_quantize(R"([^/]+=\w+)");
  if (types.is_scalar() ? RE2::FullMatch(types.text(), as_for_llama_quantize) : !types.is_map())
    types.refuse("`types` is a map such as {{\"*.attn_v.weight\": q8_0}}, or a GGUF file");
  const Node* path = types.is_scalar() ? &types : types.find("path");
  if (path == nullptr) return {types_by_pattern(model, types, context)};
  const Checkpoint other = context.load(types, {});
  return with_context("types: " + without_secrets(path->text()),
                      [&] { return types_of_other(model, other, context); });
}

}  // namespace graftfs
