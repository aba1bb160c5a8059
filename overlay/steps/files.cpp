#include <algorithm>

#include "base/text.h"
#include "overlay/model/tokenizer.h"
#include "overlay/recipe/selection.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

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
    context.note("brought in " + count_of(other.files.size(), "file"));
    if (model.gguf && std::ranges::any_of(other.files, [](const auto& file) {
          return is_tokenizer_file(file.first);
        }))
      context.advise(*from,
                     "GGUF has its own tokenizer and chat template, which these files do not "
                     "change; set keys with `output: {metadata: ...}`");
    for (auto& [name, file] : other.files) model.files[name] = std::move(file);
  } else {
    const size_t before = model.files.size();
    filter_files(model, arguments, context);
    context.note("dropped " + count_of(before - model.files.size(), "file"));
  }
  return model;
}

}  // namespace

Step files_step() {
  return {"files",
          "Chooses the files beside the weights",
          R"({from: ./base, keep: "tokenizer*"})",
          Step::Form::Keys,
          {{"from", Takes::Source, kOptional, "a source whose files are added"},
           {"keep", Takes::Patterns, kOptional, "the files to keep"},
           {"drop", Takes::Patterns, kOptional, "the files to leave out"}},
          apply_files,
          Step::Gguf::Works};
}

}  // namespace graftfs
