#include "overlay/plan/shared_folders.h"

#include <algorithm>

#include "base/text.h"
#include "overlay/plan/thin_plan.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

struct PathClaim {
  const View* view;
  ViewFilePtr file;
};

[[noreturn]] void refuse_clash(const std::string& path, const PathClaim& first, const View& view) {
  if (first.view == &view) fail("two files would be called '{}'", path);
  const bool is_gguf = path.ends_with(kGgufEnding) && !first.file->tensors.empty();
  fail("two files would be called '{}', from the views '{}' and '{}'; give each {}", path,
       first.view->name, view.name,
       first.view->folder != view.folder ? "a `folder` that the other has no files in"
       : is_gguf                         ? "its own `stem` or `folder` in `output`"
       : first.file->tensors.empty()
           ? "its own `folder` in `output`, or drop the file from one with the step `files`"
           : "its own `folder` in `output`");
}

bool is_top_level_shard(const ViewFilePtr& file) {
  return !file->tensors.empty() && file->path.ends_with(kShardEnding) && !contains(file->path, "/");
}

bool is_model_config(const ViewFilePtr& file) {
  return is_one_of(file->path, {kConfigFile, kAdapterConfigFile, "params.json"});
}

// Loaders read all the safetensors beside a config, or put an adapter on the model beside it.
void require_one_model_for_a_config(const std::vector<View>& views) {
  std::set<std::string_view> configured;
  for (const View& view : views)
    if (std::ranges::any_of(view.files, is_model_config)) configured.insert(view.folder);
  std::map<std::string_view, std::pair<const View*, std::vector<std::string_view>>> models;
  for (const View& view : views) {
    std::vector<std::string_view> shards;
    for (const ViewFilePtr& file : view.files)
      if (is_top_level_shard(file)) shards.push_back(file->path);
    if (shards.empty() || !configured.contains(view.folder)) continue;
    const auto& [first, its_shards] = models.try_emplace(view.folder, &view, shards).first->second;
    if (its_shards != shards)
      fail(
          "the views '{}' and '{}' would put two sets of safetensors beside one config, which a "
          "loader would confuse; give each its own `folder` in `output`",
          first->name, view.name);
  }
}

}  // namespace

bool is_same_file(const ViewFile& one, const ViewFile& other) {
  return one.digest == other.digest ||
         (one.is_small() && other.is_small() && one.size == other.size &&
          content_sha256(one) == content_sha256(other));
}

void join_folders(std::vector<View>& views) {
  require_one_model_for_a_config(views);
  std::map<std::string, PathClaim> files;
  std::map<std::string, const View*> folders;
  for (View& view : views) {
    folders.emplace(view.folder, &view);
    for (ViewFilePtr& file : view.files) {
      const std::string path = view.path_of(*file);
      if (!is_plain_relative_path(path)) fail("'{}' is too long for a file name", path);
      folders.emplace(Path(path).parent_path(), &view);
      const auto [claim, is_new] = files.try_emplace(path, PathClaim{&view, file});
      if (is_new) continue;
      const PathClaim& first = claim->second;
      // A mount replaces one folder at a time, so views that only nest can share nothing.
      if (first.view == &view || first.view->folder != view.folder ||
          !is_same_file(*first.file, *file))
        refuse_clash(path, first, view);
      file = first.file;
    }
  }
  for (const auto& [folder, view] : folders)
    for (Path above = folder; !above.empty(); above = above.parent_path())
      if (const auto file = files.find(above); file != files.end())
        fail(
            "'{}' would be both a file and a folder{}", above.native(),
            file->second.view == view
                ? ""
                : fmt::format(", in the views '{}' and '{}'; give one another `folder` in `output`",
                              file->second.view->name, view->name));
}

}  // namespace graftfs
