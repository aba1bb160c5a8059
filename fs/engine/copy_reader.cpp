#include "fs/engine/copy_reader.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

namespace graftfs {
namespace {

constexpr uint64_t kPrefetchBlockBytes = 4 * kMiB;
// Splicing saves about a tenth of a cold load.
// The limit is above an unprivileged mount's readahead, since all of a user's pipes share one small
// allowance.
constexpr uint64_t kSmallestSplice = 256 * kKiB;

// Puts a range of `file` into this thread's pipe, as references to its cached pages. Returns the
// end to read, which holds exactly that range until the next call, or null.
const File* pipe_pages(const File& file, uint64_t offset, uint64_t length) try {
  thread_local Pipe pipe;
  // What a failed read left behind must not reach the next.
  if (int left = 0; ::ioctl(pipe.output.fd(), FIONREAD, &left) != 0 || left > 0) pipe = Pipe();
  // A range that starts within a page takes one page more.
  const int room = static_cast<int>(length) + ::getpagesize();
  if (::fcntl(pipe.input.fd(), F_GETPIPE_SZ) < room &&
      ::fcntl(pipe.input.fd(), F_SETPIPE_SZ, room) < 0)
    return nullptr;
  auto from = static_cast<off_t>(offset);
  const ssize_t count =
      ::splice(file.fd(), &from, pipe.input.fd(), nullptr, length, SPLICE_F_NONBLOCK);
  return count == static_cast<ssize_t>(length) ? &pipe.output : nullptr;
} catch (const Error&) {
  return nullptr;  // No descriptors are left for a pipe.
}

}  // namespace

void CopyReader::run(ByteRange range, Moment arrival, const Workers::Task& read,
                     const IoQueue::Then& then) {
  std::vector<SourceSpan> spans = file_->copied_spans(range);
  if (spans.empty()) {
    read();  // A header or padding, which is in memory.
    return then("");
  }
  IoQueue& disks = engine_.disks(distinct_files(spans));
  if (!lazy_deadline(spans)) return disks.run(Urgency::Demand, read, then);
  engine_.load(std::move(spans), file_, Urgency::Demand, arrival,
               [&disks, read, then](const std::string& error) {
                 error.empty() ? disks.run(Urgency::Demand, read, then) : then(error);
               });
}

std::optional<CopyReader::Spliced> CopyReader::splice(ByteRange range) const {
  if (range.length < kSmallestSplice) return std::nullopt;
  const std::vector<SourceRun> runs = file_->source_runs(range);
  if (runs.empty() || runs[0].span.length != range.length) return std::nullopt;
  const SourceSpan& span = runs[0].span;
  auto lease = span.file->hold_still();
  const File* pipe = lease ? pipe_pages(*span.file->local(), span.offset, span.length) : nullptr;
  if (pipe == nullptr) return std::nullopt;
  span.file->check_unchanged();
  return Spliced{*pipe, std::move(lease)};
}

void CopyReader::restart() {
  const std::lock_guard lock(mutex_);
  prefetched_.clear();
}

uint64_t CopyReader::prefetch(ByteRange range) {
  const uint64_t end = std::min(file_->size, end_of(range));
  const std::lock_guard lock(mutex_);
  prefetched_.resize(ceil_div(file_->size, kPrefetchBlockBytes));
  for (uint64_t block = ceil_div(range.offset, kPrefetchBlockBytes);
       block * kPrefetchBlockBytes < end; ++block) {
    if (prefetched_[block]) continue;
    prefetched_[block] = true;
    const uint64_t start = block * kPrefetchBlockBytes;
    const auto spans =
        file_->copied_spans({start, std::min(kPrefetchBlockBytes, file_->size - start)});
    if (spans.empty()) continue;
    // It downloads nothing: each download already reaches ahead of its read.
    engine_.disks(distinct_files(spans))
        .workers()
        .submit(Urgency::Prefetch, [spans, owner = file_] {
          for (const SourceSpan& span : spans) span.file->page_in({span.offset, span.length});
        });
  }
  return end_of(range) - end;
}

}  // namespace graftfs
