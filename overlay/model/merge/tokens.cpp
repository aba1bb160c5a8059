#include "overlay/model/merge/tokens.h"

#include <algorithm>

#include "base/text.h"
#include "overlay/model/layout/end_tokens.h"

namespace graftfs {

bool has_tokenizer_files(const Checkpoint& model) {
  return std::ranges::any_of(model.files,
                             [](const auto& file) { return is_tokenizer_file(file.first); });
}

void take_tokenizer(const Checkpoint& source, Checkpoint& model) {
  const ModelLayout layout(source);
  const bool has_config = !layout.config().empty(), has_tokenizer = has_tokenizer_files(source);
  const auto is_taken = [&](const auto& file) {
    return file.first == kGenerationConfigFile ? has_config
                                               : has_tokenizer && is_tokenizer_file(file.first);
  };
  std::erase_if(model.files, is_taken);
  std::ranges::copy_if(source.files, std::inserter(model.files, model.files.end()), is_taken);
  if (has_config && model.files.contains(kConfigFile)) take_special_tokens(layout, model);
}

void check_same_tokens(const Checkpoint& lead, std::string_view lead_label, const Partner& partner,
                       std::string_view table, const std::string& place, Tokenizers& tokenizers,
                       Diagnostics& diagnostics) {
  if (!has_tokenizer_files(lead) || !has_tokenizer_files(partner.model)) return;
  const Vocabulary *own = nullptr, *other = nullptr;
  try {
    own = tokenizers.vocabulary_of(lead);
    other = tokenizers.vocabulary_of(partner.model);
  } catch (const OutOfDescriptors&) {
    throw;
  } catch (const Error& error) {
    diagnostics
        .report(code::kTokenizersDiffer, "the vocabularies were not compared: {}", error.what())
        .at(place);
  }
  if (own == nullptr || other == nullptr || own == other) return;
  const uint64_t shared = std::min(own->size(), other->size());
  uint64_t differing = 0, first = 0;
  for (const TokenRun& run : tokenizers.runs(*own, *other, other->size())) {
    if (run.other_id == run.id || run.id >= shared) continue;
    if (differing == 0) first = run.id;
    differing += std::min(run.count, shared - run.id);
  }
  if (differing == 0) return;
  // Finetunes give names to a few reserved tokens.
  constexpr uint64_t kShare = 10;
  diagnostics
      .report(differing * kShare > shared ? code::kTokenRows : code::kTokenizersDiffer,
              "{}: {} and {} have other tokens at {}, such as {}; `tokenizer_source: base` in a "
              "mergekit config maps the rows by token",
              table, partner.label, lead_label, count_of(differing, "id"), first)
      .at(place);
}

}  // namespace graftfs
