#include "fs/batch/export.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <future>

#include "base/parallel.h"
#include "base/progress.h"
#include "fs/batch/batch.h"
#include "fs/batch/replaceable.h"
#include "fs/batch/staging.h"

namespace graftfs {
namespace {

// Runs `write` while another thread keeps syncing. A disk with a cache of its own, as virtual ones
// have, would otherwise start to flush only once all is computed.
void while_syncing(const File& out, const std::function<void()>& write) {
  constexpr auto kPause = std::chrono::milliseconds(20);
  std::promise<void> ending;
  const std::future<void> ended = ending.get_future();
  // Without a second thread, these run in turn.
  parallel_for(2, 2, [&](size_t task) {
    if (task == 0) {
      const std::promise<void> own = std::move(ending);  // Its end wakes the other task.
      return write();
    }
    while (ended.wait_for(kPause) == std::future_status::timeout) out.sync();
  });
}

// safetensors saves shards that only their owner can read, beside a config that all can.
void warn_of_unlike_modes(const Path& folder) {
  std::map<mode_t, Path> by_readers;
  for (const Path& path : std::filesystem::recursive_directory_iterator(folder))
    if (struct stat status{}; ::stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode)) {
      Path& first = by_readers.try_emplace(status.st_mode & 0444U, path).first->second;
      first = std::min(first, path);
    }
  if (by_readers.size() < 2) return;
  const Path &closed = by_readers.begin()->second, &open = by_readers.rbegin()->second;
  const auto described = [&](const Path& path) {
    return fmt::format("{} has mode {:o}", path.lexically_relative(folder).native(),
                       static_cast<unsigned>(std::filesystem::status(path).permissions()));
  };
  spdlog::warn("the files differ in who can read them, as their inputs do: {}, and {}; {}",
               described(closed), described(open),
               std::filesystem::is_symlink(closed) || std::filesystem::is_symlink(open)
                   ? "a link has its source's mode, so change that, or leave out --symlinks"
                   : "--umask 022 opens all to everyone, and --umask 077 keeps all private");
}

}  // namespace

void export_plan(Engine& engine, const Plan& plan, const Path& folder,
                 const ExportOptions& options) {
  uint64_t total = 0;
  for (const ViewFilePtr& file : all_files(plan)) total += file->size;

  const bool replaces = options.replaces && is_occupied(folder);
  Staging staging(folder, replaces);
  Progress progress("exporting", total);
  const Advance advance = [&](uint64_t bytes) {
    options.poll();
    progress.advance(bytes);
  };
  std::vector<Path> written;
  for (const View& view : plan.views) {
    std::filesystem::create_directories(staging.path() / view.folder);
    for (const ViewFilePtr& file : view.files) {
      const Path path = staging.path() / view.path_of(*file);
      std::filesystem::create_directories(path.parent_path());
      if (const auto target = options.symlinks ? file->link_target() : std::nullopt) {
        std::filesystem::create_symlink(*target, path);
        advance(file->size);
      } else {
        const File out(path, O_WRONLY | O_CREAT | O_EXCL,
                       options.ignores_modes ? 0666 : file->mode | S_IWUSR);
        while_syncing(out, [&] { write_whole(engine, file, out, advance); });
        written.push_back(path);
      }
    }
  }
  if (options.finish) options.finish(staging.path());
  // After a power cut, a file under its final name must not turn out to hold zeros.
  constexpr unsigned kSyncThreads = 8;
  parallel_for(written.size(), kSyncThreads, [&](size_t i) { File(written[i], O_RDONLY).sync(); });
  options.poll();
  warn_of_unlike_modes(staging.path());
  // Something may have been saved there meanwhile.
  check_export_place(folder, replaces, options.as_one_file, plan);
  staging.publish(options.as_one_file);
}

}  // namespace graftfs
