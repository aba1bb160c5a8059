#include "fs/engine/staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

namespace graftfs {
namespace {

constexpr std::string_view kStagingName = ".graftfs-export", kReplacedName = ".graftfs-replaced";

std::vector<Path> entries_of(const Path& folder) {
  return {std::filesystem::directory_iterator(folder), std::filesystem::directory_iterator()};
}

// A slip of the hand must not cost more than an old export.
void check_replaceable(const Path& folder) {
  const char* home = std::getenv("HOME");
  for (const Path& kept : {std::filesystem::current_path(), Path(home != nullptr ? home : ".")})
    if (std::error_code ignored;
        is_within(std::filesystem::weakly_canonical(kept, ignored), folder))
      fail("{}: --force does not replace a folder that holds {}", folder.native(), kept.native());
  const dev_t device = File(folder, O_PATH).status().st_dev;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder))
    if (!entry.is_symlink() && entry.is_directory() &&
        File(entry, O_PATH).status().st_dev != device)
      fail("{}: --force does not replace a folder with a mount in it", entry.path().native());
}

}  // namespace

void check_export_folder(const Path& target, bool replaces, bool as_one_file) {
  if (!std::filesystem::exists(std::filesystem::symlink_status(target))) return;
  if (!std::filesystem::is_directory(target)) {
    if (replaces && as_one_file) return;
    fail("{}: it exists and is not a folder; {}", target.native(),
         as_one_file ? "--force replaces it" : "choose another name");
  }
  for (const Path& entry : entries_of(target)) {
    if (entry.filename() == kStagingName) continue;
    if (replaces) return check_replaceable(target);
    fail(
        "{}: the folder is not empty; choose a new or empty one, or replace all that it holds with "
        "--force",
        target.native());
  }
}

Staging::Staging(const Path& target)
    : target_(target),
      inside_(std::filesystem::is_directory(target)),
      path_(inside_ ? target / kStagingName
                    : target.parent_path() /
                          fmt::format(".{:.200}{}", target.filename().native(), kStagingName)) {
  for (Path above = path_.parent_path(); !std::filesystem::exists(above);
       above = above.parent_path())
    created_.push_back(above);
  std::error_code error;
  std::filesystem::create_directories(path_, error);
  if (error) fail("{}: cannot create: {}", target.native(), error.message());
  lock_ = File(path_, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
  if (::flock(lock_.fd(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    fail("{}: another export is writing to it", target.native());
  // What an export that was killed has left.
  for (const Path& stale : entries_of(path_)) std::filesystem::remove_all(stale);
}

Staging::~Staging() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
  for (const Path& folder : created_) std::filesystem::remove(folder, ignored);
}

void Staging::publish(bool replaces, bool as_one_file) {
  check_export_folder(target_, replaces, as_one_file);
  if (inside_)
    move_into_target();
  else
    std::filesystem::rename(as_one_file ? entries_of(path_).at(0) : path_, target_);
  created_.clear();
}

// What was there is only put aside until all is in place, so that a failure can put it back.
void Staging::move_into_target() {
  const Path aside = target_ / kReplacedName;
  std::filesystem::remove_all(aside);
  std::vector<std::pair<Path, Path>> moves;
  for (const Path& entry : entries_of(target_))
    if (entry != path_) moves.emplace_back(entry, aside / entry.filename());
  if (!moves.empty()) std::filesystem::create_directory(aside);
  for (const Path& entry : entries_of(path_)) moves.emplace_back(entry, target_ / entry.filename());
  for (size_t done = 0; done < moves.size(); ++done) {
    if (::rename(moves[done].first.c_str(), moves[done].second.c_str()) == 0) continue;
    const int error = errno;
    for (size_t undone = done; undone-- > 0;)
      std::filesystem::rename(moves[undone].second, moves[undone].first);
    ::rmdir(aside.c_str());
    errno = error;
    fail_errno(moves[done].first, "move");
  }
  std::filesystem::remove_all(aside);
}

}  // namespace graftfs
