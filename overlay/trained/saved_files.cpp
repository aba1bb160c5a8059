#include "overlay/trained/saved_files.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "overlay/dialect/tokenizer_files.h"
#include "overlay/model/layout/end_tokens.h"
#include "overlay/model/merge/tokens.h"
#include "overlay/model/merge/trained_settings.h"

namespace graftfs {
namespace {

void report_other_file(const Code& code, std::string_view what, const Checkpoint& saved,
                       const Names& names, Diagnostics& diagnostics) {
  point_to_files(
      diagnostics.report(code, "it was saved with {}, but the view has the base's", what), saved,
      names);
}

// A language model may be trained without its towers.
bool has_language_model(const ModelLayout& whole, const ModelLayout& part) {
  return std::ranges::any_of(language_sections(whole.config()), [&](const std::string& section) {
    return text_at(section_at(whole.config(), section), "model_type") == part.model_type();
  });
}

void compare_saved_config(const Checkpoint& model, const Checkpoint& saved,
                          Diagnostics& diagnostics) {
  const ModelLayout own(saved), shown(model);
  Names settings;
  if (!own.model_type().empty() && !shown.model_type().empty() && !has_language_model(shown, own) &&
      !has_language_model(own, shown))
    settings.push_back(
        fmt::format("model_type = {:.60}, not {:.60}", own.model_type(), shown.model_type()));
  for (const auto& [key, trained, kept] : differing_settings(own, shown))
    settings.push_back(
        fmt::format("{:.100} = {:.60}, not {:.60}", key, trained.dump(), kept.dump()));
  if (settings.empty()) return;
  report_other_file(
      code::kIgnoredSetting,
      fmt::format("another config ({:.500})", fmt::to_string(fmt::join(settings, "; "))), saved,
      own.model_type() == shown.model_type() ? Names{std::string(kConfigFile)} : Names(),
      diagnostics);
}

void take_saved_tokenizer(Checkpoint& model, const Checkpoint& saved, std::string_view why,
                          Diagnostics& diagnostics) {
  TokenizerChange change(model, saved);
  change.apply();
  change.follow_end_token(diagnostics);
  take_end_tokens(model, saved);
  diagnostics.report(code::kStepNote, "took the saved tokenizer, since {}", why);
}

// A trainer's own files are those that the model was trained with. Any other source may be stale.
bool is_of_training(const Checkpoint& saved) { return saved.stored && saved.stored->save_prefix; }

void settle_saved_tokenizer(Checkpoint& model, const Checkpoint& saved, Diagnostics& diagnostics) {
  const Names names = tokenizer_file_names(saved);
  if (names.empty()) return;
  Checkpoint files{.files = model.files};
  const TokenizerChange change(files, saved);
  const bool has_other_tokens = change.changes_vocabulary() || change.changes_token("eos_token") ||
                                change.changes_token("bos_token");
  if (!has_other_tokens && !change.changes_template()) return;
  const std::string what = has_other_tokens ? "another tokenizer" : "another chat template";
  if (is_of_training(saved))
    take_saved_tokenizer(model, saved, "the run had " + what, diagnostics);
  else
    report_other_file(code::kTokenizersDiffer, what, saved, names, diagnostics);
}

void settle_saved_ends(Checkpoint& model, const Checkpoint& saved, Diagnostics& diagnostics) {
  const std::vector<uint64_t> shown = generation_ends(model).ids;
  std::vector<uint64_t> more = generation_ends(saved).ids;
  std::erase_if(more, [&](uint64_t id) { return std::ranges::count(shown, id) > 0; });
  if (more.empty()) return;
  const std::string file(file_of_end_tokens(saved));
  if (file == kGenerationConfigFile && is_of_training(saved)) return take_end_tokens(model, saved);
  report_other_file(code::kConfigsDiffer,
                    fmt::format("another list of end tokens, which has {}", more.front()), saved,
                    file == kGenerationConfigFile ? Names{file} : Names(), diagnostics);
}

}  // namespace

void settle_saved_files(Checkpoint& model, const Checkpoint& saved, Diagnostics& diagnostics) {
  compare_saved_config(model, saved, diagnostics);
  settle_saved_tokenizer(model, saved, diagnostics);
  settle_saved_ends(model, saved, diagnostics);
}

void take_resized_tokenizer(Checkpoint& model, const Checkpoint& saved, Diagnostics& diagnostics) {
  if (has_tokenizer_files(saved))
    return take_saved_tokenizer(model, saved, "the vocabulary was resized", diagnostics);
  diagnostics.report(
      code::kTokenRows,
      "its embedding was resized to {}, but it has no tokenizer that says what "
      "they stand for; put the run's tokenizer in its folder",
      count_of(ModelLayout(model).count(Setting::VocabularySize).value_or(0), "row"));
}

}  // namespace graftfs
