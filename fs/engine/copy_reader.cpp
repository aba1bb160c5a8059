#include "fs/engine/copy_reader.h"

#include <algorithm>

#include "fs/engine/materialize.h"
#include "fs/engine/page_pipe.h"

namespace graftfs {
namespace {

constexpr uint64_t kAdviceBlockBytes = 4 * kMiB;
// Above an unprivileged mount's readahead, since all of a user's pipes share one small allowance.
constexpr uint64_t kSmallestSplice = 256 * kKiB;

}  // namespace

void CopyReader::on_open() {
  const std::lock_guard lock(mutex_);
  advised_.clear();
}

// If the clone takes long, this open does without it and a later one finds it.
void CopyReader::on_unfinished(bool wants_backing, const Workers::Task& then) {
  if (!wants_backing) return then();
  setup_.engine.cache_upkeep.run(
      Urgency::Demand,
      [this, self = shared_from_this()] {
        std::call_once(clone_tried_, [&] {
          clone_into_cache(*setup_.engine.cache, *cached_, setup_.label);
          cached_->find_finished();
        });
      },
      [then](const std::string& /*error*/) { then(); });
}

std::vector<SourceSpan> CopyReader::spans_of(uint64_t offset, uint64_t length) const {
  Needs needs;
  file().collect(offset, length, needs);
  return std::move(needs.spans);
}

void CopyReader::read_range(const Read& read) {
  if (!lazy_deadline()) return read_from_disk(read);
  load_sources(
      [this, offset = read.offset, length = read.length] { return spans_of(offset, length); },
      Urgency::Demand, read.arrival,
      [this, read, self = shared_from_this()](const std::string& error) {
        if (error.empty()) return read_from_disk(read);
        fail_read(*read.reply, fmt::format("{}: {}", setup_.label, error));
      });
}

void CopyReader::read_from_disk(const Read& read) {
  disks().workers().submit(Urgency::Demand, [this, read, self = shared_from_this()] {
    read_now(read.offset, read.length, *read.reply);
  });
}

void CopyReader::read_now(uint64_t offset, uint64_t length, Reply& reply) {
  Bytes bytes;
  try {
    if (length >= kSmallestSplice && try_to_splice(offset, length, reply)) return;
    bytes = scratch(length);
    file().read(offset, bytes);
  } catch (const std::exception& error) {
    return fail_read(reply, fmt::format("{}: {}", setup_.label, error.what()));
  }
  succeed(reply, std::array<ConstBytes, 1>{bytes});
}

// The kernel copies spliced pages only after our check, so nobody may write them until then.
bool CopyReader::try_to_splice(uint64_t offset, uint64_t length, Reply& reply) {
  const auto span = file().as_span(offset, length);
  const auto hold = span ? span->file->hold_still() : nullptr;
  const File* pipe = hold ? pipe_pages(*span->file->local(), span->offset, length) : nullptr;
  if (pipe == nullptr) return false;
  span->file->check_unchanged();
  setup_.stats->bytes_served += length;
  reply.send_piped(*pipe, length);
  return true;
}

uint64_t CopyReader::prefetch(uint64_t offset, uint64_t length) {
  const uint64_t end = std::min(file().size, offset + length);
  const std::lock_guard lock(mutex_);
  advised_.resize(ceil_div(file().size, kAdviceBlockBytes));
  for (uint64_t block = ceil_div(offset, kAdviceBlockBytes); block * kAdviceBlockBytes < end;
       ++block) {
    if (advised_[block]) continue;
    advised_[block] = true;
    // It downloads nothing: each download already reaches ahead of its read.
    disks().workers().submit(Urgency::Prefetch, [this, block, self = shared_from_this()] {
      const uint64_t start = block * kAdviceBlockBytes;
      for (const SourceSpan& span :
           spans_of(start, std::min(kAdviceBlockBytes, file().size - start)))
        span.file->page_in({span.offset, span.length});
    });
  }
  return offset + length - end;
}

}  // namespace graftfs
