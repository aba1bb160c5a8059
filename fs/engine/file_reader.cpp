#include "fs/engine/file_reader.h"

#include <algorithm>

#include "fs/engine/computed_reader.h"
#include "fs/engine/copy_reader.h"

namespace graftfs {
namespace {

// Prefetched pieces must stay in memory until the reader comes.
constexpr uint64_t kMaxPrefetchBytes = Engine::kPieceCacheBytes / 2;
// More than this may leave the page cache again before it is used.
constexpr uint64_t kLongestPageIn = 1024 * kMiB;

void page_in(const std::vector<SourceSpan>& spans) {
  const SourceFile* checked = nullptr;
  for (const SourceSpan& span : spans) {
    // Every read checks its source, which on NFS may mean asking the server.
    if (std::exchange(checked, span.file) != span.file) span.file->check_unchanged();
    if (span.length <= kLongestPageIn) span.file->page_in({span.offset, span.length});
  }
}

bool needs_download(const SourceSpan& span) {
  return span.file->lazy_deadline() && span.file->missing_bytes({{span.offset, span.length}}) > 0;
}

}  // namespace

std::shared_ptr<FileReader> FileReader::create(Setup setup) {
  Engine& engine = setup.engine;
  if (setup.file->computed()) return engine.make_disposed<ComputedReader>(std::move(setup));
  return engine.make_disposed<CopyReader>(std::move(setup));
}

FileReader::FileReader(Setup setup)
    : setup_(std::move(setup)),
      cached_(std::make_shared<CachedShard>(
          setup_.may_cache && file().is_composed() ? setup_.engine.cache.get() : nullptr,
          setup_.file, setup_.label)) {}

const FileReader::Inputs& FileReader::inputs() {
  std::call_once(inputs_found_, [&] {
    inputs_.sources = file().sources();
    std::set<dev_t> devices;
    for (const SourceFile* source : inputs_.sources) {
      devices.insert(source->facts().device);
      if (source->is_download()) inputs_.downloads.push_back(source);
    }
    inputs_.disks = &setup_.engine.disks(devices);
  });
  return inputs_;
}

bool FileReader::is_local() { return std::ranges::all_of(sources(), &SourceFile::local); }

std::optional<std::chrono::seconds> FileReader::lazy_deadline() {
  for (const SourceFile* source : inputs().downloads)
    if (const auto deadline = source->lazy_deadline()) return deadline;
  return std::nullopt;
}

void FileReader::check_sources() {
  for (const SourceFile* source : sources()) source->check_unchanged();
}

void FileReader::open(bool wants_backing, const std::shared_ptr<const FinishedShard>& in_use,
                      const Opened& then) {
  const auto self = shared_from_this();
  disks().run(
      Urgency::Demand, [self] { self->check_sources(); },
      [=](const std::string& error) {
        if (!error.empty()) return then(error, {});
        self->on_open();
        self->find_backing(wants_backing, in_use, then);
      });
}

void FileReader::find_backing(bool wants_backing,
                              const std::shared_ptr<const FinishedShard>& in_use,
                              const Opened& then) {
  if (const SourceFile* source = file().whole_source()) return then("", {source->local(), nullptr});
  if (cached_->entry() == nullptr) return then("", {});
  const auto self = shared_from_this();
  const auto answer = [self, then] {
    const auto shard = self->cached_->finished();
    then("", {shard ? &shard->file() : nullptr, shard});
  };
  setup_.engine.cache_reads.run(
      Urgency::Demand,
      [self, in_use] {
        if (in_use) in_use->is_intact();
        self->cached_->find_finished();
      },
      [=](const std::string& error) {
        // The kernel would wait for a stalled disk, where we can do without it.
        if (!error.empty()) return then("", {});
        self->cached_->finished() ? answer() : self->on_unfinished(wants_backing, answer);
      });
}

void FileReader::read(uint64_t offset, uint64_t length, const std::shared_ptr<Reply>& reply) {
  if (offset >= file().size || length == 0) return reply->send({});
  const Read read{offset, std::min(length, file().size - offset), reply, Moment::clock::now()};
  const auto shard = cached_->finished();
  shard ? read_finished(shard, read) : read_unfinished(read);
}

void FileReader::read_finished(const std::shared_ptr<const FinishedShard>& shard,
                               const Read& read) {
  const auto self = shared_from_this();
  // This thread's scratch, since after a task that returns, `then` runs on the same thread.
  setup_.engine.cache_reads.run(
      Urgency::Demand,
      [self, shard, offset = read.offset, length = read.length] {
        if (shard->read(offset, scratch(length))) return;
        self->cached_->drop_finished(shard);
        fail("damaged");
      },
      [self, read](const std::string& error) {
        if (!error.empty()) return self->read_unfinished(read);
        self->succeed(*read.reply, std::array<ConstBytes, 1>{scratch(read.length)});
      });
}

// Looking at a header, or at one small tensor, must not set off much work. So the kernel's
// readahead from the header does not count, and the window only grows with what has been read.
void FileReader::read_unfinished(const Read& read) {
  read_range(read);
  const uint64_t end = read.offset + read.length;
  if (!is_past_header(end - 1)) return;
  const uint64_t rest = prefetch(end, std::min(kMaxPrefetchBytes, loaded_ += read.length));
  const auto next = successor_.lock();
  if (next && rest > 0 && loaded_ > file().size / 2 && !next->cached_->finished())
    next->prefetch(next->file().data_start, rest);
}

void FileReader::load_sources(std::function<std::vector<SourceSpan>()> list, Urgency urgency,
                              Moment arrival, IoQueue::Then then) {
  const auto self = shared_from_this();
  const auto missing = std::make_shared<std::vector<SourceSpan>>();
  const auto look = [self, missing, list = std::move(list)] {
    std::vector<SourceSpan> spans = list();
    std::ranges::copy_if(spans, std::back_inserter(*missing), needs_download);
    page_in(spans);
  };
  const auto download = [self, missing] {
    for (const SourceSpan& span : *missing) span.file->fetch({span.offset, span.length});
  };
  disks().run(urgency, look, [=, then = std::move(then)](const std::string& error) {
    const auto timeout = self->lazy_deadline();
    if (!error.empty() || missing->empty() || !timeout) return then(error);
    self->setup_.engine.network.run(
        urgency, download, then,
        {{arrival + *timeout,
          fmt::format("{}: the download did not arrive by the deadline of {} s",
                      missing->front().file->facts().label, timeout->count())}});
  });
}

Bytes FileReader::scratch(uint64_t length) {
  thread_local Buffer buffer;
  if (buffer.size() < length) buffer = Buffer(length);
  return buffer.bytes().first(length);
}

void FileReader::succeed(Reply& reply, std::span<const ConstBytes> parts) {
  // The bytes may have been computed before a download was known to be wrong.
  try {
    for (const SourceFile* source : inputs().downloads) source->check_download();
  } catch (const Error& error) {
    return fail_read(reply, fmt::format("{}: {}", setup_.label, error.what()));
  }
  for (const ConstBytes& part : parts) setup_.stats->bytes_served += part.size();
  reply.send(parts);
}

void FileReader::fail_read(Reply& reply, const std::string& message) const {
  setup_.stats->record_error(message);
  reply.fail();
}

}  // namespace graftfs
