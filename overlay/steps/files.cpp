// The steps that change the files beside the weights.

#include <algorithm>

#include "base/text.h"
#include "overlay/dialect/dialect.h"
#include "overlay/dialect/sentence_files.h"
#include "overlay/dialect/tokenizer_files.h"
#include "overlay/model/layout/end_tokens.h"
#include "overlay/model/lora/own_adapters.h"
#include "overlay/model/quant/declaration.h"
#include "overlay/model/quant/format.h"
#include "overlay/model/quant/loader_limits.h"
#include "overlay/recipe/selection.h"
#include "overlay/source/file_names.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

// The quantization config is carried over, since the tensors stay quantized under the new root.
Json lifted_root(const Json& whole, const Node& root) {
  const Json* inner = find_path(whole, root.text());
  if (inner == nullptr || !inner->is_object())
    fail("`root` names '{}', which is not an object in this file", root.text());
  Json lifted = *inner;
  for (const char* key : {"quantization", "quantization_config"})
    if (whole.contains(key)) lifted[key] = whole.at(key);
  return lifted;
}

// Resolves the map of `set` or `default`, which may as a whole be a $ref.
Json assignments(const Node& node, StepContext& context) {
  Json values = resolve_value(node, context);
  if (!values.is_object()) node.refuse("expected `key: value` pairs");
  return values;
}

// A config that comes after a cast describes the weights as they were before it.
void follow_earlier_cast(Checkpoint& model) {
  if (!model.cast_dtype || model.try_read_json().empty()) return;
  const bool all_floats = std::ranges::all_of(model.tensors, [](const auto& entry) {
    return is_plain(entry.second) && is_plain_float(entry.second.dtype());
  });
  const bool has_integers = std::ranges::any_of(model.tensors, [](const auto& entry) {
    return is_plain(entry.second) && !is_plain_float(entry.second.dtype());
  });
  declare_dtype(model, config_dtype_name(*model.cast_dtype), has_integers);
  if (all_floats && read_declaration(model).method != QuantMethod::Other) erase_declaration(model);
}

// Whether the step has a word that ends so, as a key or in a dotted path.
bool names_setting(const Node& arguments, std::string_view ending) {
  bool found = false;
  arguments.each_scalar([&](const Node& word) { found |= word.text().ends_with(ending); });
  return found;
}

Checkpoint apply_config(Checkpoint model, const Node& arguments, StepContext& context) {
  const std::string& file = arguments.at("file").text();
  if (!is_plain_relative_path(file) || is_reserved_path(file) || file.ends_with(kIndexEnding))
    fail("'{}' is not a file that a view can write", file);

  Json config = model.read_json(file);
  if (const Node* root = arguments.find("root")) {
    if (!context.optional || find_path(config, root->text()) != nullptr)
      config = lifted_root(config, *root);
  }
  if (const Node* set = arguments.find("set")) {
    const Json values = assignments(*set, context);
    for (const auto& item : values.items()) make_path(config, item.key()) = item.value();
  }
  if (const Node* defaults = arguments.find("default")) {
    const Json values = assignments(*defaults, context);
    for (const auto& item : values.items())
      if (find_path(config, item.key()) == nullptr) make_path(config, item.key()) = item.value();
  }
  if (const Node* drop = arguments.find("drop"))
    for (const Node& key : drop->items()) drop_path(config, key.text());
  context.report(code::kStepNote, "{} {}", model.files.contains(file) ? "edited" : "created", file);
  model.write_json(config, file);
  model.files.at(file).is_named = true;
  if (file != kConfigFile) return model;
  if (names_setting(arguments, "dtype")) {  // The user's word holds.
    model.cast_dtype.reset();
    model.dtype_before_decoding.clear();
  }
  if (names_setting(arguments, "$ref") && !names_setting(arguments, "quantization_config"))
    follow_earlier_cast(model);
  return model;
}

void filter_files(Checkpoint& holder, const Node& arguments, StepContext& context) {
  if (const Node* keep = arguments.find("keep")) {
    decltype(holder.files) kept;
    for (const std::string& name : select_files(holder, *keep, context))
      kept.insert(holder.files.extract(name));
    for (auto& [name, file] : kept) file.is_named = true;
    holder.files = std::move(kept);
  }
  if (const Node* drop = arguments.find("drop"))
    for (const std::string& name : select_files(holder, *drop, context)) holder.files.erase(name);
}

// Files that belong together replace the model's as a set.
void bring_files(Checkpoint& model, const Checkpoint& given, StepContext& context) {
  TokenizerChange tokenizer(model, given);
  take_sentence_files(model, given);
  for (const auto& [name, file] : given.files) model.files[name] = file;
  if (model.dialect->container() != transformers_dialect().container()) return;
  if (std::ranges::any_of(given.files, [](auto& file) { return is_tokenizer_file(file.first); })) {
    tokenizer.apply();
    model.has_new_tokens = model.has_new_tokens || tokenizer.count_past_rows();
    // Configs that come with the tokenizer have its ids.
    if (!given.files.contains(file_of_end_tokens(model))) tokenizer.follow_end_token(context);
  }
  if (given.files.contains(kConfigFile)) follow_earlier_cast(model);
  if (given.files.contains(kSentenceModulesFile)) follow_sentence_modules(model);
}

Checkpoint apply_files(Checkpoint model, const Node& arguments, StepContext& context) {
  if (arguments.entries().empty()) fail("it needs `from`, `keep` or `drop`");
  if (const Node* from = arguments.find("from")) {
    Checkpoint other = context.load(*from, {.kind = LoadRequest::Kind::FilesOnly});
    // Another adapter's config must not replace that of the one beside the weights.
    const bool has_adapter = std::ranges::any_of(own_adapters(model), &OwnAdapter::is_loaded);
    std::erase_if(other.files, [&](const auto& file) {
      return (has_adapter || file.first != kAdapterConfigFile) && stands_for_weights(file.first);
    });
    filter_files(other, arguments, context);
    context.report(code::kStepNote, "brought in {}", count_of(other.files.size(), "file"));
    bring_files(model, other, context);
  } else {
    const size_t before = model.files.size();
    filter_files(model, arguments, context);
    context.report(code::kStepNote, "dropped {}", count_of(before - model.files.size(), "file"));
  }
  return model;
}

}  // namespace

Step config_step() {
  return {"config",
          "Edits a JSON file of the model",
          "{set: {rope_scaling.factor: 4.0}}",
          Step::Form::Keys,
          {{"file", Takes::Text, kConfigFile, "the file, which is created if absent"},
           {"root", Takes::Text, kOptional, "an object that becomes the whole file"},
           {"set", Takes::Map, kOptional, "dotted keys and their new values"},
           {"default", Takes::Map, kOptional, "the same, for keys that are absent"},
           {"drop", Takes::Texts, kOptional, "dotted keys to remove"}},
          apply_config};
}

Step files_step() {
  return {"files",
          "Chooses the files beside the weights",
          R"({from: ./base, keep: "tokenizer*"})",
          Step::Form::Keys,
          {{"from", Takes::Source, kOptional, "a source whose files are added"},
           {"keep", Takes::Patterns, kOptional, "the files to keep"},
           {"drop", Takes::Patterns, kOptional, "the files to leave out"}},
          apply_files};
}

}  // namespace graftfs
