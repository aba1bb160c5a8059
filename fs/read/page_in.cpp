#include "fs/read/page_in.h"

#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

namespace graftfs {
namespace {

bool is_cached(const File& file, uint64_t offset) {
  char byte = 0;
  const iovec into{&byte, 1};
  return ::preadv2(file.fd(), &into, 1, static_cast<off_t>(offset), RWF_NOWAIT) == 1;
}

}  // namespace

void page_in(const std::vector<SourceSpan>& spans) {
  // A step that reads its input itself names all of it, for every chunk.
  constexpr uint64_t kLongestSpan = 32 * kMiB;
  // Sending to nowhere copies nothing, and unlike POSIX_FADV_WILLNEED it reads in large folios.
  static const File nowhere("/dev/null", O_WRONLY);
  for (const SourceSpan& span : spans) {
    const File* file = span.file->local();
    if (file == nullptr || span.length > kLongestSpan) continue;
    if (is_cached(*file, span.offset + span.length - 1)) continue;
    auto offset = static_cast<off_t>(span.offset);
    ::sendfile(nowhere.fd(), file->fd(), &offset, span.length);
  }
}

}  // namespace graftfs
