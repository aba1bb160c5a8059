#include "fs/fuse/shared_pages.h"

#include <unistd.h>

#include <cstring>

namespace graftfs {
namespace {

// The stamp is taken before `check` runs, so a check that passes vouches for the stamp.
void vouch_for(IoQueue& queue, const Backing& backing, SharedRun run, const Workers::Task& check,
               const FoundRun& then) {
  const File& file = *backing.file();
  const auto vouched = std::make_shared<SharedRun>(run);
  const auto examine = [&file, vouched, check] {
    vouched->stamp = FileStamp::of(file.status());
    check();
    // The kernel's name for the open file, which follows renames.
    const std::string path = std::filesystem::read_symlink(file.proc_path());
    if (path.size() >= vouched->path.size()) fail("the path is too long");
    path.copy(vouched->path.data(), path.size());
  };
  queue.run(Urgency::Demand, examine, [=](const std::string& error) {
    error.empty() ? then(*vouched, backing) : then({run.offset + run.length}, {});
  });
}

}  // namespace

Path find_preload_library() {
  std::error_code error;
  const Path folder = std::filesystem::read_symlink("/proc/self/exe", error).parent_path();
  const Path prefix = folder.parent_path();
  for (const Path& place : {folder, prefix / "lib/graftfs", prefix / "libexec/graftfs"})
    if (Path library = place / "libgraftfs-preload.so"; ::access(library.c_str(), R_OK) == 0)
      return library;
  return {};
}

void find_shared_run(Engine& engine, const std::shared_ptr<FileReader>& reader, OpenMode mode,
                     const RunQuery& query, const FoundRun& then) {
  const ViewFile& file = reader->file();
  // A passed-through copy is still worth asking about, since a clone has pages of its own.
  const bool is_native = mode.is_passed_through &&
                         (mode.is_direct || file.computed() || file.whole_source() != nullptr);
  if (is_native || file.is_small() || query.offset >= file.size || query.alignment == 0)
    return then({file.size}, {});

  if (const auto shard = mode.is_passed_through ? nullptr : reader->whole_in_cache()) {
    const auto check = [reader, shard] {
      reader->check_downloads();
      shard->look();
      if (!shard->may_be_shared()) fail("it may be damaged");
    };
    return vouch_for(engine.cache_reads, {.shard = shard}, {0, file.size}, check, then);
  }
  if (file.computed() && !file.is_mixed()) {
    // With a cache, a second reader finds there what the page cache would have kept.
    const bool prefers_direct = mode.is_direct_safe && reader->cached().entry() != nullptr;
    return then({.offset = file.size, .prefers_direct = prefers_direct ? 1U : 0U}, {});
  }
  for (size_t index = file.extent_at(query.offset); index < file.extents.size(); ++index) {
    const Extent& extent = file.extents[index];
    if (extent.offset >= query.end) return then({extent.offset}, {});
    const auto span = extent.data->as_span();
    if (!span || span->file->local() == nullptr || span->length < query.least_length ||
        span->offset % query.alignment != extent.offset % query.alignment)
      continue;
    return vouch_for(
        engine.disks({span->file}), {span->file}, {extent.offset, span->length, span->offset},
        [reader, source = span->file] { source->check_unchanged(); }, then);
  }
  then({file.size}, {});
}

void count_sharing(const SharingReport& report, ReadStats& stats) {
  stats.shared_mapped_bytes += report.mapped_bytes;
  stats.shared_read_bytes += report.read_bytes;
  if (report.error == 0) return;
  const std::string_view path(report.path.data(),
                              ::strnlen(report.path.data(), report.path.size()));
  stats.record_refusal(fmt::format(
      "{}: {}", path,
      report.error == ESTALE ? "the reader finds another file there, or a changed one"
                             : std::generic_category().message(static_cast<int>(report.error))));
}

}  // namespace graftfs
