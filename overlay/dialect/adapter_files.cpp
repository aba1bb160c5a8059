#include "overlay/dialect/adapter_files.h"

#include <algorithm>

#include "base/text.h"
#include "overlay/dialect/sentence_files.h"
#include "overlay/dialect/tokenizer_files.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// Takes the adapter's tokenizer, unless it is the model's own, saved again.
void take_adapter_tokenizer(Checkpoint& model, const Checkpoint& adapter, bool trained_tokens,
                            bool has_task_head, Diagnostics& diagnostics) {
  const Names saved = tokenizer_file_names(adapter);
  if (saved.empty()) return;
  TokenizerChange change(model, adapter);
  const std::optional<uint64_t> too_many = change.count_past_rows();
  const bool is_needed = change.changes_template() || change.changes_token("eos_token") ||
                         change.changes_token("bos_token") ||
                         (has_task_head && change.changes_token("pad_token"));
  // Any setting, such as the side that is padded, may change a score or an embedding.
  const bool is_exacting = has_task_head || adapter.files.contains(kSentenceModulesFile);
  // A new pad token often has no row, and the model is right without it.
  const bool is_better = (is_exacting || change.changes_vocabulary()) && !too_many;
  if (!is_needed && !is_better && !trained_tokens) return;

  // What an earlier step chose stays, unless the adapter's rows need other tokens.
  decltype(model.files) chosen;
  for (const auto& [name, file] : model.files)
    if (is_tokenizer_file(name) && !(model.stored && file.folder == model.stored->folder))
      chosen.emplace(name, file);
  const bool only_template =
      std::ranges::all_of(chosen, [](const auto& file) { return is_template_file(file.first); });
  if (!only_template && !(trained_tokens && change.changes_vocabulary())) {
    if (is_needed || change.changes_vocabulary())
      point_to_files(
          diagnostics.report(
              code::kTokenizersDiffer,
              "the adapter was saved with another tokenizer or chat template than an earlier "
              "step chose, and that one stays"),
          adapter, saved);
    return;
  }
  if (too_many)
    diagnostics.report(code::kTokenRows,
                       "the adapter's tokenizer has {}, more than the embedding has rows; save the "
                       "adapter with its embeddings, or `resize` the model first",
                       count_of(*too_many, "token"));
  change.apply();
  if (only_template)
    for (const auto& [name, file] : chosen) model.files[name] = file;
  change.follow_end_token(diagnostics);
  diagnostics.report(code::kStepNote, "took the adapter's tokenizer");
}

}  // namespace

void take_adapter_files(Checkpoint& model, const Checkpoint& adapter, bool trained_tokens,
                        bool has_task_head, Diagnostics& diagnostics) {
  if (model.stored && adapter.stored && model.stored->folder == adapter.stored->folder) return;
  take_adapter_tokenizer(model, adapter, trained_tokens, has_task_head, diagnostics);
  take_end_tokens(model, adapter);
  if (take_sentence_files(model, adapter) == 0) return;
  diagnostics.report(code::kStepNote, "took the adapter's pooling, prompts and further modules");
  report_modules_without_files(model, diagnostics);
}

}  // namespace graftfs
