#include "fs/read/file_reader.h"

#include <algorithm>

#include "fs/read/computed_reader.h"
#include "fs/read/copy_reader.h"

namespace graftfs {
namespace {

// Prefetched pieces must stay in memory until the reader comes.
constexpr uint64_t kMaxPrefetchBytes = Engine::kPieceCacheBytes / 2;

}  // namespace

std::shared_ptr<FileReader> FileReader::create(Setup setup) {
  if (setup.file->computed()) return std::make_shared<ComputedReader>(std::move(setup));
  return std::make_shared<CopyReader>(std::move(setup));
}

FileReader::FileReader(Setup setup)
    : setup_(std::move(setup)),
      cached_(std::make_shared<CachedShard>(
          setup_.may_cache && file().is_composed() ? setup_.engine.cache.get() : nullptr,
          setup_.file, setup_.label)) {}

const std::vector<const SourceFile*>& FileReader::sources() {
  std::call_once(sources_found_, [&] {
    std::set<const SourceFile*> distinct;
    for (const SourceSpan& span : file().needs().spans) distinct.insert(span.file);
    sources_.assign(distinct.begin(), distinct.end());
  });
  return sources_;
}

bool FileReader::is_local() { return std::ranges::all_of(sources(), &SourceFile::local); }

void FileReader::check_sources() {
  for (const SourceFile* source : sources()) source->check_unchanged();
}

Backing FileReader::find_backing() {
  if (const SourceFile* source = file().whole_source()) return {source->local(), nullptr};
  auto shard = cached_->find_finished();
  return {shard ? &shard->file() : nullptr, shard};
}

void FileReader::read(uint64_t offset, uint64_t length, const std::shared_ptr<Reply>& reply) {
  if (offset >= file().size || length == 0) return reply->send({});
  length = std::min(length, file().size - offset);
  if (const auto shard = cached_->finished()) {
    const Bytes bytes = scratch(length);
    if (shard->read(offset, bytes)) return succeed(*reply, std::array<ConstBytes, 1>{bytes});
    cached_->drop_finished(shard);
  }
  read_range(offset, length, reply);
  run_ahead(offset + length, length);
}

// Looking at a header, or at one small tensor, must not set off much work. So the kernel's
// readahead from the header does not count, and the window only grows with what has been read.
void FileReader::run_ahead(uint64_t end, uint64_t length) {
  if (!is_past_header(end - 1)) return;
  const uint64_t rest = prefetch(end, std::min(kMaxPrefetchBytes, loaded_ += length));
  const auto next = successor_.lock();
  if (next && rest > 0 && loaded_ > file().size / 2 && !next->cached_->finished())
    next->prefetch(next->file().data_start, rest);
}

Bytes FileReader::scratch(uint64_t length) {
  thread_local Buffer buffer;
  if (buffer.size() < length) buffer = Buffer(length);
  return buffer.bytes().first(length);
}

void FileReader::succeed(Reply& reply, std::span<const ConstBytes> parts) const {
  for (const ConstBytes& part : parts) setup_.stats->bytes_served += part.size();
  reply.send(parts);
}

void FileReader::fail_read(Reply& reply, const std::string& message) const {
  setup_.stats->record_error(message);
  reply.fail();
}

}  // namespace graftfs
