#include "fs/read/page_in.h"

#include <fcntl.h>
#include <sys/sendfile.h>

namespace graftfs {

void page_in(const std::vector<SourceSpan>& spans) {
  // A step that reads its input itself names all of it, for every chunk.
  constexpr uint64_t kLongestSpan = 32 * kMiB;
  // Sending to nowhere copies nothing, and unlike POSIX_FADV_WILLNEED it reads in large folios.
  static const File nowhere("/dev/null", O_WRONLY);
  for (const SourceSpan& span : spans) {
    const File* file = span.file->local();
    if (file == nullptr || span.length > kLongestSpan) continue;
    auto offset = static_cast<off_t>(span.offset);
    ::sendfile(nowhere.fd(), file->fd(), &offset, span.length);
  }
}

}  // namespace graftfs
