// The steps that change the files beside the weights.

#include <algorithm>

#include "base/text.h"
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
  return model;
}

void filter_files(Checkpoint& holder, const Node& arguments, StepContext& context) {
  if (const Node* keep = arguments.find("keep")) {
    decltype(holder.files) kept;
    for (const std::string& name : select_files(holder, *keep, context))
      kept.insert(holder.files.extract(name));
    holder.files = std::move(kept);
  }
  if (const Node* drop = arguments.find("drop"))
    for (const std::string& name : select_files(holder, *drop, context)) holder.files.erase(name);
}

Checkpoint apply_files(Checkpoint model, const Node& arguments, StepContext& context) {
  if (arguments.entries().empty()) fail("it needs `from`, `keep` or `drop`");
  if (const Node* from = arguments.find("from")) {
    Checkpoint other = context.load(*from, {.kind = LoadRequest::Kind::FilesOnly});
    std::erase_if(other.files, [](const auto& file) {
      return file.first != kAdapterConfigFile && stands_for_weights(file.first);
    });
    filter_files(other, arguments, context);
    context.report(code::kStepNote, "brought in {}", count_of(other.files.size(), "file"));
    for (auto& [name, file] : other.files) model.files[name] = std::move(file);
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
