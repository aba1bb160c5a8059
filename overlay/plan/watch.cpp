#include "overlay/plan/watch.h"

#include <fcntl.h>
#include <glob.h>
#include <re2/re2.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "base/text.h"
#include "overlay/container/checkpoint_reader.h"
#include "overlay/model/tokenizer.h"
#include "overlay/source/file_names.h"
#include "overlay/source/local/local_folder.h"
#include "overlay/source/local/read_lease.h"

namespace graftfs {
namespace {

Hasher& add_bytes_mark(Hasher& hasher, const struct stat& status) {
  return hasher.add(status.st_ino).add(status.st_size).add(nanoseconds(status.st_mtim));
}

Digest stamp_of(const Path& file) {
  struct stat status {};
  if (::stat(file.c_str(), &status) != 0) return {};
  Hasher hasher;
  return add_bytes_mark(hasher.add(file.native()), status)
      .add(nanoseconds(status.st_ctim))
      .finish();
}

// The files that a loader reads. A log beside them may be written for ever.
struct ModelFiles {
  explicit ModelFiles(const Path& folder) {
    int64_t last_weights = 0, last_temporary = -1;
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      const std::string name = entry.path().filename();
      const bool is_temporary = is_temporary_name(name), is_weights = has_source_ending(name);
      struct stat status {};
      if (!(is_temporary || is_weights || name.ends_with(".json") || is_tokenizer_file(name)) ||
          describes_training(name) || ::stat(entry.path().c_str(), &status) != 0 ||
          !S_ISREG(status.st_mode))
        continue;
      if (is_temporary) last_temporary = std::max(last_temporary, nanoseconds(status.st_ctim));
      if (is_weights) last_weights = std::max(last_weights, nanoseconds(status.st_ctim));
      if (!is_temporary) by_name.emplace(name, status);
    }
    is_being_saved = last_temporary >= last_weights;
  }

  Digest stamp() const {
    Hasher hasher;
    for (const auto& [name, status] : by_name)
      add_bytes_mark(hasher.add(name), status).add(nanoseconds(status.st_ctim));
    return hasher.finish();
  }

  std::map<std::string, struct stat> by_name;
  bool is_being_saved;
};

// A writer may give a shard its full size first, so that only its open descriptor tells.
bool has_writer(const Path& folder, const ModelFiles& files) {
  return std::ranges::any_of(files.by_name, [&](const auto& entry) {
    const File file(folder / entry.first, O_RDONLY);
    return ReadLease(file).writers() == ReadLease::Writers::Some;
  });
}

// Those of the model's tensors. Throws unless it has them all, and its config.
std::map<std::string, uint64_t> whole_shards(const Path& path, const ModelFiles& files) {
  std::vector<std::string> warnings;
  const Checkpoint model = CheckpointReader(1, false).read(
      open_local_folder(path, path, {.files = {false}}, warnings), {}, warnings);
  const auto is_absent = [](const auto& entry) { return entry.second.is_absent(); };
  if (std::ranges::any_of(model.tensors, is_absent) ||
      (!model.gguf && model.read_json().empty() && model.read_json(kAdapterConfigFile).empty()))
    fail("it is not whole");
  std::map<std::string, uint64_t> shards;
  for (const auto& [name, status] : files.by_name)
    if (Hasher hasher; has_source_ending(name) && !model.files.contains(name))
      shards[name] = leading_bits(add_bytes_mark(hasher, status).finish());
  return shards;
}

std::vector<Path> matching_folders(const FolderPattern& pattern) {
  std::string base = pattern.base;
  RE2::GlobalReplace(&base, R"([\\*?\[])", R"(\\\0)");
  glob_t found{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> owner(&found, ::globfree);
  ::glob((Path(base) / pattern.glob).c_str(), GLOB_ONLYDIR | GLOB_NOSORT, nullptr, &found);
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

std::string name_of(const Path& folder, const FolderPattern& pattern) {
  const auto parts_of = [](const Path& path) {
    std::vector<std::string> parts(path.begin(), path.end());
    std::erase(parts, "");
    return parts;
  };
  const std::vector<std::string> wanted = parts_of(pattern.glob), parts = parts_of(folder);
  const auto wild = std::ranges::find_if(
      wanted, [](const std::string& part) { return part.find_first_of("*?[") != part.npos; });
  Path name;
  for (auto part = parts.end() - std::max<ptrdiff_t>(1, wanted.end() - wild); part != parts.end();
       ++part)
    name /= *part;
  return name;
}

}  // namespace

bool is_being_saved(const Path& folder) try {
  return ModelFiles(folder).is_being_saved;
} catch (const std::filesystem::filesystem_error&) {
  return false;
}

// Headers are read only when a file has changed. A trainer that saves into a folder again replaces
// one shard at a time, and each is sound by itself, so only the earlier save tells a mix.
Watched::Folder Watched::look_at(const Path& path, const Folder& known) {
  Folder now{path, std::nullopt, false, known.last_save};
  try {
    const ModelFiles files(path);
    if (files.is_being_saved) return now;
    const Digest stamp = files.stamp();
    if (stamp == known.stamp) return {path, stamp, known.is_whole, known.last_save};
    if (has_writer(path, files)) return now;
    now.stamp = stamp;
    const Shards shards = whole_shards(path, files);
    size_t kept = 0;
    for (const auto& [name, mark] : shards)
      kept += known.last_save.contains(name) && known.last_save.at(name) == mark ? 1 : 0;
    if (kept == 0 || kept == shards.size()) return {path, stamp, true, shards};
    spdlog::info(
        "{}: {} of its {} are new, so it is left out until the others are too, or until `graftfs "
        "reload`",
        path.lexically_normal().native(), shards.size() - kept, count_of(shards.size(), "shard"));
  } catch (const OutOfDescriptors&) {
    throw;
  } catch (const std::runtime_error&) {
    // It is being written or removed, or holds no model.
  }
  return now;
}

Watched::Folders Watched::look_at(const FolderPattern& pattern, const Folders& known) {
  Folders folders;
  for (const Path& path : matching_folders(pattern)) {
    const std::string name = name_of(path, pattern);
    // In a path of the recipe, such a name would stand for a variable of the environment.
    if (contains(name, "${") || !is_utf8(name)) continue;
    const auto before = known.find(name);
    folders[name] = look_at(path, before == known.end() ? Folder() : before->second);
  }
  return folders;
}

std::map<std::string, Digest> Watched::whole_stamps(const Folders& folders) {
  std::map<std::string, Digest> stamps;
  for (const auto& [name, folder] : folders)
    if (folder.is_whole) stamps.emplace_hint(stamps.end(), name, *folder.stamp);
  return stamps;
}

void Watched::add_file(const Path& file) { files_.emplace(file, stamp_of(file)); }

std::vector<std::string> Watched::whole_folders(const FolderPattern& pattern) {
  if (!folders_.contains(pattern)) {
    folders_.emplace(pattern, look_at(pattern, earlier_[pattern]));
    earlier_.erase(pattern);
  }
  std::vector<std::string> names;
  for (const auto& [name, stamp] : whole_stamps(folders_.at(pattern))) names.push_back(name);
  std::ranges::sort(names, natural_less);
  return names;
}

Watched Watched::successor() const {
  Watched next;
  next.earlier_ = folders_;
  return next;
}

Watched Watched::again() const {
  Watched now;
  for (const auto& [file, stamp] : files_) now.add_file(file);
  for (const auto& [pattern, folders] : folders_) now.folders_[pattern] = look_at(pattern, folders);
  return now;
}

bool Watched::operator==(const Watched& other) const {
  return files_ == other.files_ &&
         std::ranges::equal(folders_, other.folders_, [](const auto& left, const auto& right) {
           return left.first == right.first &&
                  whole_stamps(left.second) == whole_stamps(right.second);
         });
}

bool Watched::has_any_file_changed() const {
  return std::ranges::any_of(files_,
                             [](const auto& file) { return stamp_of(file.first) != file.second; });
}

bool Watched::has_folder_changed(const std::string& name) const {
  return std::ranges::any_of(folders_, [&](const auto& pattern) {
    const auto found = pattern.second.find(name);
    return found != pattern.second.end() && found->second.is_whole &&
           ModelFiles(found->second.path).stamp() != found->second.stamp;
  });
}

std::vector<std::string> Watched::patterns_without_folders() const {
  std::vector<std::string> globs;
  for (const auto& [pattern, folders] : folders_)
    if (whole_stamps(folders).empty()) globs.push_back(pattern.glob);
  return globs;
}

Json Watched::saved() const {
  Json files = Json::array(), patterns = Json::array();
  for (const auto& [file, stamp] : files_) files.push_back(Json::array({file.native(), stamp}));
  for (const auto& [pattern, folders] : folders_) {
    Json last_saves = Json::array();
    for (const auto& [name, folder] : folders)
      if (folder.last_save.size() > 1) last_saves.push_back(Json::array({name, folder.last_save}));
    patterns.push_back(
        Json::array({pattern.base.native(), pattern.glob, whole_stamps(folders), last_saves}));
  }
  return Json::array({files, patterns});
}

Watched Watched::load(const Json& saved) {
  Watched watched;
  for (const Json& file : saved.at(0))
    file.at(1).get_to(watched.files_[file.at(0).get<std::string>()]);
  for (const Json& pattern : saved.at(1)) {
    Folders& folders = watched.folders_[{pattern.at(0).get<std::string>(), pattern.at(1)}];
    for (const auto& [name, stamp] : pattern.at(2).items())
      folders[name] = {{}, stamp.get<Digest>(), true};
    for (const Json& save : pattern.size() > 3 ? pattern[3] : Json::array())
      save.at(1).get_to(folders[save.at(0)].last_save);
  }
  return watched;
}

}  // namespace graftfs
