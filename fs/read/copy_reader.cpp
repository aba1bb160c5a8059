#include "fs/read/copy_reader.h"

#include <algorithm>

#include "fs/read/materialize.h"
#include "fs/read/page_in.h"
#include "fs/read/page_pipe.h"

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

Backing CopyReader::find_backing() {
  Backing backing = FileReader::find_backing();
  if (backing.file != nullptr || cached_->entry() == nullptr) return backing;
  std::call_once(clone_tried_,
                 [&] { clone_into_cache(*setup_.engine.cache, file(), setup_.label); });
  return FileReader::find_backing();
}

void CopyReader::read_range(uint64_t offset, uint64_t length, const std::shared_ptr<Reply>& reply) {
  if (is_local()) return read_now(offset, length, *reply);
  setup_.engine.input.submit(
      Urgency::Demand, [=, this, self = shared_from_this()] { read_now(offset, length, *reply); });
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
  const ReadLease::Hold hold = span ? span->file->hold_still() : nullptr;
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
    setup_.engine.input.submit(Urgency::Prefetch, [block, shown = setup_.file] {
      const uint64_t start = block * kAdviceBlockBytes;
      Needs needs;
      shown->collect(start, std::min(kAdviceBlockBytes, shown->size - start), needs);
      page_in(needs.spans);
    });
  }
  return offset + length - end;
}

}  // namespace graftfs
