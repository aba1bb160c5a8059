#include "cli/run_folder.h"

#include <fcntl.h>
#include <re2/re2.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "base/threads.h"
#include "fs/cache/finished_shard.h"
#include "fs/fuse/kernel_mount.h"
#include "overlay/plan/sources.h"

namespace graftfs {
namespace {

namespace stdfs = std::filesystem;

constexpr std::string_view kNamePrefix = "graftfs-", kClaimEnding = ".lock";
// A claim holds this while the folder is filled, and then a line for each of graftfs's files. An
// empty one vouches for nothing.
constexpr std::string_view kAllIsOurs = "all";
constexpr int kNumberedNames = 100;

Path claim_path(const Path& folder) {
  return folder.parent_path() / fmt::format(".{}{}", folder.filename().native(), kClaimEnding);
}

// Not open if a run has the name, or another user has made a file of it.
File try_to_claim(const Path& folder) {
  const Path path = claim_path(folder);
  const int fd = ::open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
  if (const int error = errno; fd < 0 && !stdfs::exists(stdfs::symlink_status(path))) {
    errno = error;
    fail_errno(folder, "create");
  }
  if (fd < 0) return {};
  File claim = File::adopt(fd, path);
  const struct stat status = claim.status();
  const bool is_ours =
      S_ISREG(status.st_mode) && status.st_nlink == 1 && status.st_uid == ::geteuid();
  return is_ours && ::flock(fd, LOCK_EX | LOCK_NB) == 0 && is_still_linked(claim) ? std::move(claim)
                                                                                  : File();
}

void write_claim(const File& claim, std::string_view text) {
  claim.resize(0);
  claim.write(0, bytes_of(text));
}

// A file's mark changes when the file is saved, but not after a chmod.
std::string mark_of(const Path& folder, const Path& file) {
  struct stat status {};
  if (::lstat(file.c_str(), &status) != 0) fail_errno(file, "stat");
  Hasher hasher;
  hasher.add(file.lexically_relative(folder).native()).add(status.st_size);
  return to_hex(hasher.add(nanoseconds(status.st_mtim)).finish());
}

// Links are removed, and never followed.
void remove_own_files(const Path& folder, const Path& below,
                      const std::set<std::string_view>& marks) {
  ::chmod(below.c_str(), 0700);
  for (const auto& entry : std::vector(stdfs::directory_iterator(below), {})) {
    if (!entry.is_symlink() && entry.is_directory())
      remove_own_files(folder, entry, marks);
    else if (marks.contains(kAllIsOurs) || marks.contains(mark_of(folder, entry)))
      stdfs::remove(entry);
  }
  ::rmdir(below.c_str());
}

// Leaves the name free, unless it is another user's. False if that failed; the claim must then
// stay, for a later run to try again.
bool sweep(const Path& folder, const File& claim) try {
  detach_own_mount(folder);
  struct stat status {};
  if (::lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
      status.st_uid != ::geteuid())
    return true;
  std::string marks(claim.status().st_size, '\0');
  claim.read(0, std::as_writable_bytes(std::span(marks)));
  const std::vector<std::string_view> lines = split_at(marks, "\n");
  remove_own_files(folder, folder, {lines.begin(), lines.end()});
  if (!stdfs::exists(folder)) return true;
  const Path kept = folder.parent_path() / fmt::format("saved-{:.8}-{}", to_hex(random_digest()),
                                                       folder.filename().native());
  stdfs::rename(folder, kept);
  logger().warn(
      "files were saved into the folder of `run`, which ends with it; they are kept in {}",
      kept.native());
  return true;
} catch (const std::exception& error) {
  logger().warn("{}: cannot be removed: {}", folder.native(), describe(error));
  return false;
}

void sweep_and_release(const Path& folder, const File& claim) {
  if (sweep(folder, claim)) ::unlink(claim.path().c_str());
}

// False if the name is another user's, or cannot be freed.
bool try_to_make(const Path& folder, const File& claim) {
  if (!sweep(folder, claim)) return false;
  write_claim(claim, "");
  if (::mkdir(folder.c_str(), 0700) == 0) return true;
  const int error = errno;
  ::unlink(claim.path().c_str());
  errno = error;
  if (error != EEXIST) fail_errno(folder, "create");
  return false;
}

[[noreturn]] void sweep_after(const File& lifeline, const Path& folder, const File& claim) {
  ::prctl(PR_SET_NAME, "graftfs-sweeper");
  // What ends the command's process group or service must leave this process a moment more.
  ::setsid();
  for (const int signal : {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGPIPE}) std::signal(signal, SIG_IGN);
  for (char byte = 0; ::read(lifeline.fd(), &byte, 1) < 0 && errno == EINTR;) continue;
  sweep_and_release(folder, claim);
  ::_exit(0);
}

// The last part of a path or a Hub id. It ends up in shell commands, so only plain letters stay.
std::string plain_name(const std::string& source) {
  static const RE2 last_part(
      R"((?s)([^/]*?)(?i:\.(?:gguf|safetensors|bin|pth?|ckpt|ya?ml|json))?(?:@[^/]*)?(?:#/.*|/*)$)");
  static const RE2 other(R"([^\pL\pN._-]+)"), start(R"(^.{0,40})");
  std::string name;
  RE2::PartialMatch(source, last_part, &name);
  RE2::GlobalReplace(&name, other, "_");
  RE2::Extract(std::string(name), start, R"(\0)", &name);
  return name.empty() ? "model" : name;
}

}  // namespace

Path temporary_folder() {
  Path folder = first_variable({"TMPDIR"}, "/tmp");
  if (std::error_code error; !stdfs::is_directory(folder, error))
    fail("{}: {}; set TMPDIR to a folder", folder.native(),
         error ? error.message() : "not a folder");
  return folder;
}

// The name comes from the recipe's words and not from the weights, so that a served model keeps its
// name when it is trained further or fetched again.
std::string run_folder_name(const Arguments& arguments) {
  const Target& target = arguments.targets.front();
  Journal journal;
  const Recipe recipe = read_recipe(target, journal);
  const auto resolved = [&](const Node& word) -> std::string {
    const std::optional<Path> path = existing_path(word, recipe.base);
    return path ? (*path / "").lexically_normal().parent_path().native() : word.text();
  };
  std::string source = target.piped_recipe ? "" : target.name;
  for (const ViewRecipe& view : recipe.views) {
    if (view.name != arguments.view.value_or(".") || !view.from) continue;
    const Node* from = view.from->is_map() ? view.from->find("path") : &*view.from;
    if (from != nullptr && from->is_scalar() && !from->text().starts_with(kViewPrefix))
      source = resolved(*from);
  }
  if (recipe.thin) source = recipe.thin->parent_path();

  Hasher hasher;
  hasher.add(::geteuid()).add(arguments.view.value_or(""));
  hasher.add(target.loader.value_or("")).add(target.shard_size.value_or(""));
  // A word without a slash is seldom a path, and a folder of that name may come and go.
  const auto add = [&](const Node& word) {
    const std::string path = resolved(word);
    hasher.add(contains(word.text(), "/") || path == source ? path : word.text());
  };
  recipe.document.each_scalar(add);
  recipe.flag_steps.each_scalar([&](const Node& word) {
    hasher.add(contains(word.text(), "/")
                   ? (target.working_folder / word.text()).lexically_normal().native()
                   : word.text());
  });
  for (const auto& [name, value] : recipe.settings) {
    hasher.add(name);
    value.each_scalar(add);
  }
  return fmt::format("{}{}-{:.8}", kNamePrefix, plain_name(source), to_hex(hasher.finish()));
}

RunFolder::RunFolder(const Path& parent, const std::string& name) {
  for (int number = 1; !claim_; ++number) {
    // Later suffixes are random, so that nobody can take all the names beforehand.
    const std::string suffix =
        number > kNumberedNames ? to_hex(random_digest()).substr(0, 12) : std::to_string(number);
    path_ = stdfs::canonical(parent) / (number == 1 ? name : fmt::format("{}-{}", name, suffix));
    if (number > 2 * kNumberedNames)
      fail("{}: cannot lock a file of this user's there", parent.native());
    if (File claim = try_to_claim(path_); claim && try_to_make(path_, claim))
      claim_ = std::move(claim);
  }
  File its;
  std::tie(its, lifeline_) = socket_pair(SOCK_STREAM, "the sweeper");
  sweeper_ = ::fork();
  if (sweeper_ == 0) {
    lifeline_ = File();
    sweep_after(its, path_, claim_);
  }
  if (const int error = errno; sweeper_ < 0) {
    sweep_and_release(path_, claim_);
    fail_to_start("a process", error);
  }
}

void RunFolder::begin_filling() const { write_claim(claim_, kAllIsOurs); }

void RunFolder::remove_abandoned(const Path& parent) {
  std::error_code absent;
  for (const Path& path : std::vector<Path>(stdfs::directory_iterator(parent, absent), {})) {
    const std::string name = path.stem();
    if (path.extension() != kClaimEnding || !name.starts_with(fmt::format(".{}", kNamePrefix)))
      continue;
    const Path folder = parent / name.substr(1);
    if (const File claim = try_to_claim(folder)) sweep_and_release(folder, claim);
  }
}

void RunFolder::hand_over() const {
  std::string marks;
  for (const auto& entry : stdfs::recursive_directory_iterator(path_))
    if (entry.is_symlink() || !entry.is_directory()) marks += mark_of(path_, entry) + '\n';
  write_claim(claim_, marks);
}

// A fork of this process may hold the lifeline too, so closing it would not be enough.
void RunFolder::remove() {
  if (sweeper_ <= 0) return;
  ::shutdown(lifeline_.fd(), SHUT_WR);
  int status = 0;
  while (::waitpid(sweeper_, &status, 0) < 0 && errno == EINTR) continue;
  sweeper_ = 0;
  if (WIFSIGNALED(status) && is_still_linked(claim_)) sweep_and_release(path_, claim_);
}

}  // namespace graftfs
