#include "api/tensor_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace graftfs {
namespace {

constexpr uint64_t kLeastMappedBytes = 256 * kKiB;
// A process may have 65,530 mappings by default, and most are the host's to use.
constexpr size_t kMostFileMappings = 16'384;
// Reused memory needs no page faults and no zeroing, which cost as much as quantizing does.
constexpr uint64_t kMostSpareBytes = 64 * kMiB;
constexpr std::align_val_t kSmallAlignment{64};

}  // namespace

TensorMemory& TensorMemory::own() {
  static TensorMemory& memory = *new TensorMemory;
  return memory;
}

Bytes TensorMemory::allocate(uint64_t size) {
  if (size < kLeastMappedBytes)
    return {static_cast<std::byte*>(::operator new(size, kSmallAlignment)), size};
  std::unique_lock lock(mutex);
  Mapping mapping{nullptr, size, false};
  if (const auto spare = std::ranges::find(spare_.rbegin(), spare_.rend(), size, &Mapping::size);
      spare != spare_.rend()) {
    mapping = *spare;
    spare_.erase(std::next(spare).base());
    spare_bytes_ -= size;
  } else {
    lock.unlock();
    mapping.start =
        ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping.start == MAP_FAILED) throw std::bad_alloc();
    ::madvise(mapping.start, size, MADV_HUGEPAGE);
    lock.lock();
  }
  lent_.emplace(mapping.start, mapping);
  return {static_cast<std::byte*>(mapping.start), size};
}

Bytes TensorMemory::map(const Data& data, ByteRange range, uint64_t alignment) {
  const std::optional<SourceSpan> span = data.as_span();
  // A download's blocks are checked as they are read, which a mapping would bypass.
  if (range.length < kLeastMappedBytes || !span || span->file->is_download() ||
      span->file->local() == nullptr || (span->offset + range.offset) % alignment != 0)
    return {};
  const uint64_t offset = span->offset + range.offset, before = offset % ::getpagesize();
  const std::lock_guard lock(mutex);
  if (file_mappings_ == kMostFileMappings) return {};
  const Mapping mapping{::mmap(nullptr, before + range.length, PROT_READ | PROT_WRITE, MAP_PRIVATE,
                               span->file->local()->fd(), static_cast<off_t>(offset - before)),
                        before + range.length, true};
  if (mapping.start == MAP_FAILED) return {};
  const Bytes bytes{static_cast<std::byte*>(mapping.start) + before, range.length};
  lent_.emplace(bytes.data(), mapping);
  ++file_mappings_;
  return bytes;
}

void TensorMemory::release(void* start) {
  std::unique_lock lock(mutex);
  const auto lent = lent_.extract(start);
  if (!lent) return ::operator delete(start, kSmallAlignment);
  const Mapping& mapping = lent.mapped();
  if (!mapping.is_of_file && mapping.size <= kMostSpareBytes) {
    spare_bytes_ += spare_.emplace_back(mapping).size;
    return trim(lock);
  }
  if (mapping.is_of_file) --file_mappings_;
  lock.unlock();
  ::munmap(mapping.start, mapping.size);
}

void TensorMemory::add_view() {
  const std::lock_guard lock(mutex);
  ++views_;
}

void TensorMemory::remove_view() {
  std::unique_lock lock(mutex);
  --views_;
  trim(lock);
}

void TensorMemory::trim(std::unique_lock<std::mutex>& lock) {
  std::list<Mapping> surplus;
  while (spare_bytes_ > (views_ == 0 ? 0 : kMostSpareBytes)) {
    spare_bytes_ -= spare_.front().size;
    surplus.splice(surplus.end(), spare_, spare_.begin());
  }
  lock.unlock();
  for (const Mapping& mapping : surplus) ::munmap(mapping.start, mapping.size);
}

}  // namespace graftfs
