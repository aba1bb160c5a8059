// Decides which places an export may take. A slip of the hand must cost no more than one old model.

#include <fcntl.h>
#include <re2/re2.h>

#include <algorithm>

#include "base/buffer.h"
#include "base/mount_table.h"
#include "base/text.h"
#include "fs/batch/export.h"
#include "overlay/model/tokenizer.h"
#include "overlay/plan/source_card.h"
#include "overlay/plan/thin_record.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

namespace stdfs = std::filesystem;

constexpr size_t kMaxReplacedFiles = 1'000'000;

using FileId = std::pair<dev_t, ino_t>;

std::optional<FileId> id_of(const Path& path) {
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0) return std::nullopt;
  return FileId(status.st_dev, status.st_ino);
}

// Folders are compared by inode, since a bind mount gives a folder a second path.
bool lies_in(const Path& path, const std::set<FileId>& places) {
  const auto id = id_of(path);
  return (id && places.contains(*id)) ||
         (path.has_relative_path() && lies_in(path.parent_path(), places));
}

// Links are never followed.
struct OldContent {
  explicit OldContent(const Path& target) {
    if (const auto id = id_of(target)) places.insert(*id);
    if (!stdfs::is_directory(target)) return;
    for (stdfs::recursive_directory_iterator entry(target), end; entry != end; ++entry) {
      const std::string name = entry->path().lexically_relative(target);
      if (name == kStagingName) {
        entry.disable_recursion_pending();
        continue;
      }
      if (entry->is_symlink() || !entry->is_directory()) {
        files.insert(name);
      } else {
        places.insert(id_of(entry->path()).value());
        if (stdfs::is_empty(*entry)) empty_folders.insert(name + '/');
      }
      if (files.size() > kMaxReplacedFiles)
        fail("{}: --force does not replace over {}", target.native(),
             count_of(kMaxReplacedFiles, "file"));
    }
  }

  std::set<std::string> files, empty_folders;
  std::set<FileId> places;  // The target and the folders in it.
};

bool has_same_bytes(const Path& path, const ViewFile& file) {
  if (!stdfs::is_regular_file(path) || stdfs::file_size(path) != file.size) return false;
  const File old(path, O_RDONLY);
  for (uint64_t offset = 0; offset < file.size; offset += kMiB) {
    Buffer held(std::min(kMiB, file.size - offset)), fresh(held.size());
    old.read(offset, held.bytes());
    file.read(offset, fresh.bytes());
    if (text_of(held.bytes()) != text_of(fresh.bytes())) return false;
  }
  return true;
}

// Accepts each old file that it knows to be part of what the export stands in for, and no other.
class OldExport {
 public:
  OldExport(const Path& target, const OldContent& old, const Plan& plan)
      : target_(target), old_(old), new_(files_by_path(plan)) {
    for (const auto& [path, file] : new_) {
      if (!file->tensors.empty() || is_weights(path) || Path(path).filename() == kThinRecordFile)
        new_model_folders_.insert(folder_of(path));
      has_npy_ |= path.ends_with(".npy");
      if (!file->tensors.empty()) new_models_[folder_of(path)].insert(model_name(path));
    }
  }

  void check() {
    for (const std::string& path : old_.empty_folders) check_own_work(path);
    for (const std::string& path : old_.files) check_own_work(path);
    // Parts come last, since they need their model.
    for (const bool is_part : {false, true})
      for (const std::string& path : old_.files)
        if (is_weights(path) && is_part == model_of_part(path).has_value()) check_weights(path);
    for (const std::string& path : old_.files)
      if (!is_weights(path) && !new_.contains(path)) check_other(path);
  }

 private:
  // No file has this name. As beside any GGUF, other files are not taken for parts of these models.
  static constexpr std::string_view kSharedModels = "/.gguf";

  static std::string folder_of(const std::string& path) { return Path(path).parent_path(); }

  [[noreturn]] void refuse(std::string_view what, std::string_view path) const {
    fail(
        "{}: --force replaces only one model or an earlier export, but this folder holds {}: {}; "
        "choose another folder, or move that away",
        target_.native(), what, path);
  }

  // The record of a thin folder stands for its weights.
  bool is_weights(const std::string& path) const {
    const std::string name = Path(path).filename();
    if (name == kThinRecordFile)
      return stdfs::is_regular_file(target_ / path) &&
             is_thin_record(read_file(target_ / path, kMaxJsonBytes));
    return (name.ends_with(kShardEnding) || has_weights_extension(name) ||
            (has_npy_ && name.ends_with(".npy"))) &&
           !describes_training(name) && !name.starts_with('.');
  }

  // A repository or a trainer's state cannot be made again, so it goes only if the export has the
  // very same bytes.
  void check_own_work(const std::string& path) const {
    static const RE2 repository(R"((.*/)?\.(git|hg|svn|dvc)(/.*)?)", RE2::Latin1);
    const bool is_repository = RE2::FullMatch(path, repository);
    // A view may well be called checkpoint-500.
    const auto view = std::ranges::find_if(new_model_folders_, [&](const std::string& folder) {
      return !folder.empty() && path.starts_with(folder + '/');
    });
    const size_t start = view == new_model_folders_.end() ? 0 : view->size() + 1;
    if (!is_repository && !is_training_state(std::string_view(path).substr(start))) return;
    if (const auto same = new_.find(path);
        same == new_.end() || !has_same_bytes(target_ / path, *same->second))
      refuse(is_repository ? "a repository" : "the state of a training run", path);
  }

  // If the weights lie in a subfolder that published models have, returns that model's folder.
  static std::optional<std::string> model_of_part(const std::string& path) {
    static const RE2 form(
        R"((?:(.*?)/)??(?:(?:onnx|openvino|coreml|metal|\d+_(?:Dense|LayerNorm))/.*)"
        R"(|original/consolidated\.\d+\.pth))",
        RE2::Latin1);
    std::string model;
    return RE2::FullMatch(path, form, &model) ? std::optional(model) : std::nullopt;
  }

  // Files of one model share this name. Those that loaders look for are all called "model".
  std::string model_name(const std::string& path) const {
    static const RE2 numbers(R"((\.safetensors)?-\d+-of-\d+)");
    static const RE2 usual(
        R"(((diffusion_pytorch_)?model|consolidated|weights)(\.(fp|bf)\d+)?\.safetensors)"
        R"(|(diffusion_)?pytorch_model(\.(fp|bf)\d+)?\.bin|model\.onnx|tf_model\.h5)"
        R"(|flax_model\.msgpack|rust_model\.ot|.*\.npy)");
    std::string name = Path(path).filename();
    if (name == kThinRecordFile || name == kThinDecoyFile) return "model";
    RE2::Replace(&name, numbers, "");
    const std::set<std::string>& indexed = indexed_shards(folder_of(path));
    if (indexed.contains(Path(path).filename())) return "model";
    const bool is_second = !indexed.empty() && name == single_shard_name("model");
    return RE2::FullMatch(name, usual) && !is_second ? "model" : name;
  }

  const std::set<std::string>& indexed_shards(const std::string& folder) const {
    const auto [index, is_new] = indexes_.try_emplace(folder);
    const Path file = target_ / index->first / index_name("model");
    if (is_new && stdfs::is_regular_file(file)) {
      const std::string text = read_file(file, 512 * kMiB);
      for (const std::string_view part : split_at(text, "\""))
        if (part.ends_with(kShardEnding)) index->second.emplace(part);
    }
    return index->second;
  }

  void check_weights(const std::string& path) {
    // A further part of the model, which a view passes on.
    if (const auto same = new_.find(path); same != new_.end() && same->second->tensors.empty() &&
                                           has_same_bytes(target_ / path, *same->second))
      return;
    const std::string folder = folder_of(path);
    std::string name = model_name(path);
    if (const auto model = model_of_part(path); model && models_.contains(*model)) return;
    if (!folder.empty() && !new_model_folders_.contains(folder)) refuse("another model", path);
    // No export is a PyTorch file, and one with a name of its own is a trainer's as a rule.
    if (has_torch_ending(path) && name != "model" && !name.starts_with(kAdapterStem) &&
        !new_.contains(path))
      refuse("a PyTorch file", path);
    // The models of a shared folder count as one, but only those that the export writes again.
    if (const auto shared = new_models_.find(folder);
        shared != new_models_.end() && shared->second.size() > 1 && shared->second.contains(name))
      name = kSharedModels;
    const auto [first, is_new] = models_.try_emplace(folder, name);
    if (is_new) first_weights_[folder] = path;
    if (first->second != name)
      refuse("another model",
             new_.contains(path) || name == kSharedModels ? first_weights_.at(folder) : path);
  }

  // Other files count as part of a model only beside its config, or in a subfolder that models
  // usually have. Weights without a config are often kept among unrelated files.
  void check_other(const std::string& path) const {
    static const RE2 beside_any(R"((?i)readme.*|licen[cs]e.*|modelfile|\.gitattributes|\.ds_store|)"
                                R"(.*config\.json|.*\.index\.json|graftfs-manifest\.json)");
    static const RE2 usual_folder(
        R"(\d+_\w+|\.cache|additional_chat_templates|assets|figures|images)"
        R"(|onnx|openvino|coreml|metal|original)");
    // To remove a link loses nothing.
    if (stdfs::is_symlink(target_ / path) || path == kManifestFile) return;
    const std::string name = Path(path).filename();
    if (models_.contains(folder_of(path)) &&
        (RE2::FullMatch(name, beside_any) || is_tokenizer_file(name) || is_licence_file(name)))
      return;
    const bool is_small =
        stdfs::is_regular_file(target_ / path) && stdfs::file_size(target_ / path) <= kMaxJsonBytes;
    for (Path folder = path, below; !folder.empty() && is_small;) {
      below = std::exchange(folder, folder.parent_path());
      const auto model = models_.find(folder);
      if (model == models_.end() || model->second.ends_with(kGgufEnding) ||
          !(old_.files.contains(folder / kConfigFile) ||
            old_.files.contains(folder / kAdapterConfigFile)))
        continue;
      const auto fresh = new_.lower_bound(below / "");
      if (below == path || RE2::FullMatch(below.filename().native(), usual_folder) ||
          (fresh != new_.end() && fresh->first.starts_with((below / "").native())))
        return;
    }
    refuse("a file that is part of no model", path);
  }

  const Path& target_;
  const OldContent& old_;
  const FilesByPath new_;
  std::set<std::string> new_model_folders_;
  std::map<std::string, std::set<std::string>> new_models_;  // Their names, by folder.
  bool has_npy_ = false;
  std::map<std::string, std::string> models_;         // The name of each folder's one model.
  std::map<std::string, std::string> first_weights_;  // The first file of that model.
  mutable std::map<std::string, std::set<std::string>> indexes_;  // Their shards, by folder.
};

// This includes each source file, since it may be a link or lie in the Hub's cache.
std::vector<Path> all_inputs(const Plan& plan) {
  std::vector<Path> inputs = plan.inputs;
  for (const SourceUse& use : source_uses(all_files(plan)))
    if (const File* file = use.file->local(); file != nullptr && !use.file->is_download())
      inputs.push_back(stdfs::weakly_canonical(file->path()));
  return inputs;
}

}  // namespace

bool is_occupied(const Path& target) {
  if (!stdfs::is_directory(target)) return stdfs::exists(stdfs::symlink_status(target));
  const stdfs::directory_iterator entries(target);
  return std::any_of(begin(entries), end(entries),
                     [](const Path& entry) { return entry.filename() != kStagingName; });
}

void check_export_place(const Path& target, bool replaces, bool as_one_file) {
  if (!is_occupied(target)) return;
  const std::string& name = target.native();
  if (!stdfs::is_directory(target) && !(replaces && as_one_file))
    fail("{}: it exists{}", name,
         as_one_file ? "; --force replaces it" : " and is not a folder; choose another name");
  if (!replaces)
    fail(
        "{}: the folder is not empty; choose a new or empty one, or replace the model in it with "
        "--force",
        name);
  const char* home = std::getenv("HOME");
  for (const Path& kept : {stdfs::current_path(), Path(home != nullptr ? home : ".")})
    if (std::error_code ignored; is_within(stdfs::weakly_canonical(kept, ignored), target))
      fail("{}: --force does not replace a folder that holds {}", name, kept.native());
  if (const auto mount = find_mount_below(target))
    fail("{}: --force does not replace a folder with a mount in it", *mount);
  for (Path above = target; above.has_relative_path(); above = above.parent_path())
    if (above.filename().native().starts_with("models--") && stdfs::exists(above / "snapshots"))
      fail("{}: --force does not replace anything in the Hub's cache", name);
  if (const std::vector<std::string> parts = parts_of_split(target.filename()); parts.size() > 1)
    fail("{}: --force does not replace one part of a split GGUF; choose another name", name);
}

void check_export_place(const Path& target, bool replaces, bool as_one_file, const Plan& plan) {
  check_export_place(target, replaces, as_one_file);
  const OldContent old(target);
  for (const Path& input : all_inputs(plan)) {
    const auto id = id_of(input);
    if (lies_in(input, old.places) || (id && lies_in(target, {*id})))
      fail("{}: it overlaps the input {}", target.native(), input.native());
  }
  OldExport(target, old, plan).check();
}

}  // namespace graftfs
