#include "overlay/dialect/sentence_files.h"

#include <algorithm>

#include "base/text.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// Maps each module's folder, with a final slash, to its class. The transformer itself has none.
std::map<std::string, std::string> sentence_module_folders(const Checkpoint& model) {
  std::map<std::string, std::string> folders;
  for (const Json& module : model.try_read_json(kSentenceModulesFile))
    if (const std::string path = text_at(module, "path"); !path.empty() && path != ".")
      folders[path + "/"] = text_at(module, "type");
  return folders;
}

bool has_files_below(const Checkpoint& model, const std::string& folder) {
  const auto next = model.files.lower_bound(folder);
  return next != model.files.end() && next->first.starts_with(folder);
}

bool is_sentence_setting(std::string_view name) {
  return is_one_of(name, {kSentenceModulesFile, "config_sentence_transformers.json"}) ||
         (name.starts_with("sentence_") && name.ends_with("_config.json"));
}

}  // namespace

size_t take_sentence_files(Checkpoint& model, const Checkpoint& given) {
  auto folders = sentence_module_folders(model);
  const auto listed =
      given.files.contains(kSentenceModulesFile) ? sentence_module_folders(given) : folders;
  folders.insert(listed.begin(), listed.end());
  for (const auto& folder : folders)
    if (!listed.contains(folder.first) || has_files_below(given, folder.first))
      std::erase_if(model.files,
                    [&](const auto& file) { return file.first.starts_with(folder.first); });
  size_t taken = 0;
  for (const auto& file : given.files) {
    const auto holds_it = [&](const auto& folder) { return file.first.starts_with(folder.first); };
    if (!is_sentence_setting(file.first) && std::ranges::none_of(listed, holds_it)) continue;
    model.files[file.first] = file.second;
    ++taken;
  }
  return taken;
}

void report_modules_without_files(const Checkpoint& model, Diagnostics& diagnostics) {
  for (const auto& [folder, type] : sentence_module_folders(model))
    if (!has_files_below(model, folder) && contains_any(type, {"Pooling", "Dense"}))
      diagnostics.report(code::kLostModule,
                         "{} lists {}, but neither the adapter nor the model has that folder",
                         kSentenceModulesFile, folder);
}

}  // namespace graftfs
