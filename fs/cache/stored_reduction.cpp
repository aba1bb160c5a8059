#include "fs/cache/stored_reduction.h"

#include "fs/cache/records.h"

namespace graftfs {

StoredReduction::StoredReduction(Cache& cache, ReductionPtr reduction)
    : cache_(cache), reduction_(std::move(reduction)) {
  Needs needs{.reductions = {reduction_.get()}};
  add_inputs_of_reductions(needs);
  key_ = key_with_downloads(reduction_->traits().digest, distinct_files(needs.spans));
  Hasher entry;
  entry.add("reductions");
  if (!needs.spans.empty()) {
    // Each addition to an entry counts its files, so a very large source gets several.
    const SourceSpan& first = needs.spans.front();
    entry.add(first.file->facts().identity).add(first.offset / (8 * kGiB));
    label_ = first.file->facts().label;
  }
  entry_key_ = entry.finish();
}

bool StoredReduction::restore() const try {
  const auto entry = cache_.existing_entry(entry_key_);
  if (!entry) return false;
  const uint64_t size = reduction_->traits().size;
  const auto value = decode_note(key_, read_file(entry->folder() / to_hex(key_), size + kKiB));
  if (!value || value->size() != size) return false;
  reduction_->set_value(bytes_of(*value));
  return true;
} catch (const Error&) {
  return false;
}

void StoredReduction::store() const {
  const auto entry = cache_.entry(entry_key_, "reductions", label_);
  if (!entry) return;
  const std::string note = encode_note(key_, text_of(reduction_->value()));
  uint64_t bytes = note.size() + 4 * kKiB;  // Each file is rounded up to a block.
  std::error_code absent;
  for (const auto& file : std::filesystem::directory_iterator(entry->folder(), absent))
    if (const uint64_t size = file.file_size(absent); !absent) bytes += size + 4 * kKiB;
  if (entry->reserve(bytes)) replace_file(entry->folder() / to_hex(key_), note);
}

}  // namespace graftfs
