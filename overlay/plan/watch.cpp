#include "overlay/plan/watch.h"

#include <fcntl.h>
#include <glob.h>
#include <re2/re2.h>

#include <algorithm>

#include "base/text.h"
#include "overlay/container/checkpoint_reader.h"
#include "overlay/model/tokenizer.h"
#include "overlay/source/file_names.h"
#include "overlay/source/local/local_folder.h"
#include "overlay/source/local/read_lease.h"

namespace graftfs {
namespace {

Digest stamp_of(const Path& file) {
  struct stat status {};
  if (::stat(file.c_str(), &status) != 0) return {};
  return Hasher()
      .add(file.native())
      .add(status.st_ino)
      .add(status.st_size)
      .add(nanoseconds(status.st_mtim))
      .add(nanoseconds(status.st_ctim))
      .finish();
}

// Those that a loader reads. A log beside them may be written for ever.
std::vector<Path> model_files(const Path& folder) {
  std::vector<Path> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if ((has_source_ending(name) || name.ends_with(".json") || is_tokenizer_file(name)) &&
        !describes_training(name) && entry.is_regular_file())
      files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

// A writer may give a shard its full size first, so that only its open descriptor tells.
bool is_whole(const Path& path, const std::vector<Path>& files) {
  for (const Path& name : files)
    if (const File file(name, O_RDONLY); ReadLease(file).writers() == ReadLease::Writers::Some)
      return false;
  std::vector<std::string> warnings;
  const Checkpoint model = CheckpointReader(1, false).read(
      open_local_folder(path, path, {.files = {false}}, warnings), {}, warnings);
  const auto is_absent = [](const auto& entry) { return entry.second.is_absent(); };
  return std::ranges::none_of(model.tensors, is_absent) &&
         (model.gguf || !model.read_json().empty() || !model.read_json(kAdapterConfigFile).empty());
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

Watched::Stamps Watched::look_at(const FolderPattern& pattern, const Stamps& known) {
  Stamps whole;
  for (const Path& folder : matching_folders(pattern)) {
    const std::string name = name_of(folder, pattern);
    // In a path of the recipe, such a name would stand for a variable of the environment.
    if (contains(name, "${") || !is_utf8(name)) continue;
    try {
      const std::vector<Path> files = model_files(folder);
      Hasher hasher;
      for (const Path& file : files) hasher.add(stamp_of(file));
      const Digest stamp = hasher.finish();
      const auto before = known.find(name);
      if ((before != known.end() && before->second == stamp) || is_whole(folder, files))
        whole.emplace(name, stamp);
    } catch (const OutOfDescriptors&) {
      throw;
    } catch (const std::runtime_error&) {
      continue;  // It is being written or removed, or holds no model.
    }
  }
  return whole;
}

void Watched::add_file(const Path& file) { files_.emplace(file, stamp_of(file)); }

std::vector<std::string> Watched::whole_folders(const FolderPattern& pattern) {
  if (!folders_.contains(pattern)) folders_.emplace(pattern, look_at(pattern, {}));
  std::vector<std::string> names;
  for (const auto& [name, stamp] : folders_.at(pattern)) names.push_back(name);
  std::ranges::sort(names, natural_less);
  return names;
}

Watched Watched::again() const {
  Watched now;
  for (const auto& [file, stamp] : files_) now.add_file(file);
  for (const auto& [pattern, stamps] : folders_) now.folders_[pattern] = look_at(pattern, stamps);
  return now;
}

std::vector<std::string> Watched::patterns_without_folders() const {
  std::vector<std::string> globs;
  for (const auto& [pattern, stamps] : folders_)
    if (stamps.empty()) globs.push_back(pattern.glob);
  return globs;
}

Json Watched::saved() const {
  Json files = Json::array(), folders = Json::array();
  for (const auto& [file, stamp] : files_) files.push_back(Json::array({file.native(), stamp}));
  for (const auto& [pattern, stamps] : folders_)
    folders.push_back(Json::array({pattern.base.native(), pattern.glob, stamps}));
  return Json::array({files, folders});
}

Watched Watched::load(const Json& saved) {
  Watched watched;
  for (const Json& file : saved.at(0))
    file.at(1).get_to(watched.files_[file.at(0).get<std::string>()]);
  for (const Json& folder : saved.at(1))
    folder.at(2).get_to(watched.folders_[{folder.at(0).get<std::string>(), folder.at(1)}]);
  return watched;
}

}  // namespace graftfs
