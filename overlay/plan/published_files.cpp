#include "overlay/plan/published_files.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include <set>

#include "base/text.h"
#include "overlay/model/tokenizer.h"
#include "overlay/plan/card_text.h"
#include "overlay/plan/provenance.h"
#include "overlay/plan/source_card.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

bool is_model_settings(const std::string& name) {
  static const RE2 form(
      R"((((video_|image_|audio_)?(pre)?processor|generation|tokenizer|adapter|scheduler|open_clip)"
      R"(|sentence_\w+|(hf_)?quant(ize|ization)?|router|mlx_lm)_)?config\.json)"
      R"(|(config_sentence_transformers|modules|model_index|params|hadamard_packing)\.json)");
  return RE2::FullMatch(name, form);
}

bool is_read_by_loaders(const std::string& path) {
  static const RE2 code(
      R"((modeling|configuration|(image_|video_)?processing|feature_extraction)_\w+\.py)");
  const std::string name = Path(path).filename();
  if (path == ".gitattributes" || is_tokenizer_file(path) || name.starts_with(kAdapterStem))
    return !is_training_state(path);
  if (path.starts_with('.') || is_training_state(path) || describes_training(path)) return false;
  if (is_model_settings(name)) return path == name || !stands_for_weights(path);
  return !stands_for_weights(path) &&
         (is_tokenizer_file(name) || is_licence_file(name) || RE2::FullMatch(name, code) ||
          has_weights_extension(name) || name.ends_with(kShardEnding) ||
          name.ends_with(kIndexEnding));
}

// Libraries record where they loaded a model or a vocabulary from.
void shorten_recorded_paths(Json& settings) {
  for (auto&& [key, value] : settings.items()) {
    if (value.is_object()) shorten_recorded_paths(value);
    if (!value.is_string() || !(key.ends_with("name_or_path") || key.ends_with("_file"))) continue;
    const std::string path = value;
    if (const auto hub = hub_location_of(path))
      value = hub->repository;
    else if (path.starts_with('/') || path.starts_with('~'))
      value = published_place(path, "");
  }
}

}  // namespace

void keep_publishable_files(Checkpoint& model, Diagnostics& diagnostics) {
  std::set<std::string> left_out;
  std::erase_if(model.files, [&](const auto& entry) {
    const auto& [path, file] = entry;
    if (file.is_named || is_read_by_loaders(path)) return false;
    if (path != kCardFile) left_out.insert(top_entry(path));
    return true;
  });
  for (const auto& [path, file] : model.files) {
    if (!is_model_settings(Path(path).filename())) continue;
    if (Json settings = model.try_read_json(path); !settings.empty()) {
      shorten_recorded_paths(settings);
      model.write_json(settings, path);
    }
  }
  if (!left_out.empty())
    diagnostics.report(code::kUnpublishedFiles,
                       "a folder with a card leaves out the files that no loader is known to read: "
                       "{}; `files: {{from: SOURCE, keep: [NAME]}}` brings one in",
                       fmt::join(left_out, ", "));
}

}  // namespace graftfs
