#include "overlay/source/file_hash.h"

#include <algorithm>
#include <functional>

#include "base/buffer.h"
#include "base/parallel.h"
#include "base/progress.h"

namespace graftfs {
namespace {

constexpr std::string_view kHashNoteTag = "sha256:";

Digest hash_note_key(const SourceFile& file) {
  return Hasher().add("sha256 of source").add(file.facts().identity).finish();
}

std::optional<Digest> known_sha256(const SourceFile& file, CacheStore* cache) {
  if (file.facts().sha256) return file.facts().sha256;
  const auto note = cache != nullptr ? cache->recall(hash_note_key(file)) : std::nullopt;
  if (!note || !note->starts_with(kHashNoteTag)) return std::nullopt;
  return parse_digest(note->substr(kHashNoteTag.size()));
}

class RehashingStore final : public CacheStore {
 public:
  explicit RehashingStore(std::shared_ptr<CacheStore> cache) : cache_(std::move(cache)) {}

  std::optional<std::string> recall(const Digest& key) override {
    std::optional<std::string> note = cache_->recall(key);
    if (note && note->starts_with(kHashNoteTag)) note.reset();
    return note;
  }
  void remember(const Digest& key, std::string_view note) override { cache_->remember(key, note); }
  std::shared_ptr<CacheEntry> entry(const Digest& key, std::string_view kind,
                                    std::string_view label) override {
    return cache_->entry(key, kind, label);
  }

 private:
  std::shared_ptr<CacheStore> cache_;
};

}  // namespace

Digest hash_content(const SourceFile& file, Progress& progress) {
  const uint64_t size = file.facts().size;
  Buffer buffer(std::min(size, kMiB));
  Hasher hasher;
  for (uint64_t offset = 0; offset < size; offset += buffer.size()) {
    const Bytes piece = buffer.bytes().first(std::min<uint64_t>(buffer.size(), size - offset));
    file.read(offset, piece);
    hasher.update(piece);
    progress.advance(piece.size());
  }
  file.check_unchanged();
  return hasher.finish();
}

std::shared_ptr<CacheStore> without_remembered_hashes(std::shared_ptr<CacheStore> cache) {
  return std::make_shared<RehashingStore>(std::move(cache));
}

Digest file_sha256(const SourceFile& file, CacheStore* cache) {
  return file_sha256s({&file}, cache, 1).front();
}

std::vector<Digest> file_sha256s(const std::vector<const SourceFile*>& files, CacheStore* cache,
                                 unsigned threads) {
  std::vector<Digest> hashes(files.size());
  std::vector<size_t> unknown;
  uint64_t total = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    if (const auto known = known_sha256(*files[i], cache)) {
      hashes[i] = *known;
    } else {
      unknown.push_back(i);
      total += files[i]->facts().size;
    }
  }
  if (unknown.empty()) return hashes;

  // One file cannot be shared between threads, so the largest must not start last.
  std::ranges::stable_sort(unknown, std::greater(),
                           [&](size_t i) { return files[i]->facts().size; });
  Progress progress("hashing", total);
  parallel_for(unknown.size(), threads, [&](size_t turn) {
    const size_t i = unknown[turn];
    hashes[i] = hash_content(*files[i], progress);
    if (cache != nullptr)
      cache->remember(hash_note_key(*files[i]), std::string(kHashNoteTag) + to_hex(hashes[i]));
  });
  return hashes;
}

}  // namespace graftfs
