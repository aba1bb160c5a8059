#include "fs/batch/thin.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "base/buffer.h"
#include "base/text.h"
#include "overlay/plan/thin_plan.h"
#include "overlay/plan/thin_record.h"
#include "overlay/source/file_hash.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// A loader might take such files for the weights, and they may be larger than those.
bool is_left_out_of_thin(const ViewFile& file) {
  const std::string& path = file.path;
  if (!file.tensors.empty()) return false;
  if (path == kThinRecordFile || path == kManifestFile) return true;
  if (path.ends_with(".json") && !contains(path, "/")) return false;
  return stands_for_weights(path) || is_training_state(path);
}

// Where they find no safetensors, vLLM and SGLang load any other *.bin or *.pt, and they do not
// miss the weights of a quantized model.
bool may_pass_for_weights(const ViewFilePtr& file) {
  const std::string& path = file->path;
  return !contains(path, "/") && (path.ends_with(".bin") || path.ends_with(".pt")) &&
         path != "training_args.bin";
}

// Without its base's weights beside it, transformers may put the adapter on another base.
void refuse_own_adapter(const View& view) {
  const auto has = [&](std::string_view name) {
    return std::ranges::any_of(view.files, [&](const ViewFilePtr& file) {
      return file->path == name && file->tensors.empty();
    });
  };
  if (has(kAdapterConfigFile) && std::ranges::any_of(kAdapterWeightFiles, has))
    fail(
        "{}: a thin folder cannot hold the adapter that lies beside the weights; merge it, with "
        "`--lora` or a `lora` step, or leave it out with `files: {{drop: \"adapter*\"}}`",
        view.source);
}

void refuse_shared_folders(const Plan& plan) {
  std::map<std::string_view, std::string_view> names;
  for (const View& view : plan.views)
    if (const auto [first, is_new] = names.emplace(view.folder, view.name); !is_new)
      fail(
          "the views '{}' and '{}' share a folder, but a thin folder holds one; choose with --view",
          first->second, view.name);
}

// Only the view and those that it is built on are recorded, and no URL keeps its query.
void add_recipe(ThinRecord& record, const PlanBasis& basis) {
  const std::vector<std::string> names = basis.resolutions->views_behind(record.view);
  std::set<std::string> urls;
  for (const std::string& name : names) {
    const auto found = basis.resolutions->by_view.find(name);
    if (found == basis.resolutions->by_view.end()) continue;
    for (const RecipeWord& word : found->second.words) {
      record.meanings.emplace(word, basis.resolutions->meanings.at(word));
      if (is_url(word.text)) urls.insert(word.text);
    }
  }
  const auto scrub = [&](const Node& word) {
    const std::string bare = is_url(word.text()) ? without_secrets(word.text()) : "";
    return urls.contains(bare) ? word.with_text(bare) : word;
  };
  for (auto& [word, meaning] : record.meanings) meaning = meaning.with_scalars(scrub);
  Node views = Node::of_map({}, "");
  for (const ViewRecipe& view : basis.recipe->views) {
    if (std::ranges::count(names, view.name) > 0)
      views.add(view.name, body_with_flags(view).with_scalars(scrub));
    if (view.name == record.view) record.flag_steps = view.flag_steps.with_scalars(scrub);
  }
  record.recipe = names.size() == 1 && record.view == "." ? views.at(".")
                                                          : Node::of_map({{"views", views}}, "");
}

// Knows the hashes of files that several views share.
class ThinHashes {
 public:
  ThinHashes(const Plan& plan, bool of_sources, CacheStore& cache, unsigned threads) {
    if (!of_sources) return;
    std::vector<ViewFilePtr> files = files_behind_thin(plan);
    std::erase_if(files, [](const ViewFilePtr& file) { return file->is_small(); });
    std::vector<const SourceFile*> present;
    for (const SourceUse& use : source_uses(files))
      if (use.file->missing_bytes({{0, use.file->facts().size}}) == 0) present.push_back(use.file);
    const std::vector<Digest> hashes = file_sha256s(present, &cache, threads);
    for (size_t i = 0; i < hashes.size(); ++i) sources_.emplace(present[i], hashes[i]);
  }

  std::optional<Digest> of(const SourceFile& file) const {
    const auto known = sources_.find(&file);
    return known != sources_.end() ? known->second : file.facts().sha256;
  }

  Digest of(const ViewFile& file) {
    if (!files_.contains(file.digest)) files_.emplace(file.digest, content_sha256(file));
    return files_.at(file.digest);
  }

 private:
  std::map<const SourceFile*, Digest> sources_;
  std::map<Digest, Digest> files_;
};

std::vector<ThinEntry> source_entries(const std::vector<ViewFilePtr>& files,
                                      const ThinHashes& hashes) {
  std::vector<ThinEntry> entries;
  for (const SourceUse& use : source_uses(files)) {
    const SourceFile::Facts& facts = use.file->facts();
    const File* local = is_url(facts.label) ? nullptr : use.file->local();
    entries.push_back({thin_source_name(local != nullptr ? local->path().native() : facts.label),
                       facts.size, facts.identity, hashes.of(*use.file)});
  }
  std::ranges::sort(entries, {}, &ThinEntry::path);
  const auto is_same = [](const ThinEntry& a, const ThinEntry& b) { return a.path == b.path; };
  entries.erase(std::unique(entries.begin(), entries.end(), is_same), entries.end());
  return entries;
}

mode_t mode_of_thin_record(const View& view, const PlanBasis& basis) {
  std::vector<ViewFilePtr> files = view.files;
  std::erase_if(files, [](const ViewFilePtr& file) { return is_left_out_of_thin(*file); });
  return mode_of_record(files, basis);
}

void write_plain_file(const ViewFile& file, const Path& path) {
  std::filesystem::create_directories(path.parent_path());
  const File out(path, O_WRONLY | O_CREAT | O_EXCL, file.mode | S_IWUSR);
  Buffer buffer(std::min(file.size, kMiB));
  for (uint64_t offset = 0; offset < file.size; offset += kMiB) {
    const Bytes piece = buffer.bytes().first(std::min(kMiB, file.size - offset));
    file.read(offset, piece);
    out.write(offset, piece);
  }
}

}  // namespace

std::vector<ViewFilePtr> files_behind_thin(const Plan& plan) {
  std::vector<ViewFilePtr> files = all_files(plan);
  std::erase_if(files, [](const ViewFilePtr& file) { return is_left_out_of_thin(*file); });
  return files;
}

Plan thin_plan(const OpenTarget& target, bool hashes_sources, unsigned threads) {
  const Plan& full = target.plan();
  std::ranges::for_each(full.views, refuse_own_adapter);
  refuse_shared_folders(full);
  ThinHashes hashes(full, hashes_sources, target.cache(), threads);
  Plan thin{.basis = full.basis, .folders = full.folders, .inputs = full.inputs};
  for (const View& view : full.views) {
    ThinRecord record{.version = GRAFTFS_VERSION, .view = view.name};
    add_recipe(record, full.basis);
    std::vector<ViewFilePtr> kept, unhashed;
    for (const ViewFilePtr& file : view.files) {
      if (is_left_out_of_thin(*file)) continue;
      const bool is_weights = !file->tensors.empty();
      ThinEntry entry{file->path, file->size, file->digest};
      if (file->is_small())
        entry.sha256 = hashes.of(*file);
      else
        unhashed.push_back(file);
      (is_weights ? record.weights : record.files).push_back(std::move(entry));
      if (!is_weights) kept.push_back(file);
    }
    record.sources = source_entries(unhashed, hashes);
    for (const ThinEntry& source : record.sources)
      if (!is_url(source.path))
        thin.inputs.push_back(std::filesystem::weakly_canonical(source.path));

    const auto add = [&](std::string_view name, std::string text) {
      kept.push_back(plain_file(
          std::string(name), inline_data(std::move(text), mode_of_thin_record(view, full.basis))));
    };
    if (std::ranges::any_of(kept, may_pass_for_weights))
      add(kThinDecoyFile,
          "This thin folder has no weights. This file keeps a loader without graftfs from taking\n"
          "another file for them.\n");
    // It comes last, so that a folder which has it is complete.
    add(kThinRecordFile, thin_record_text(record));
    thin.views.push_back({.name = view.name, .folder = view.folder, .files = std::move(kept)});
  }
  return thin;
}

void write_thin_folder(OpenTarget& target, const Path& folder) {
  namespace stdfs = std::filesystem;
  std::error_code error;
  if (stdfs::exists(folder, error) && !(stdfs::is_directory(folder) && stdfs::is_empty(folder)))
    fail("{}: a thin folder needs a new or empty folder", folder.native());
  const Plan plan = thin_plan(target, false);
  const Path place = stdfs::weakly_canonical(stdfs::absolute(folder));
  for (const Path& input : plan.inputs)
    if (is_within(place, input))
      fail("{}: it lies in the source {}, which is never written", folder.native(), input.native());
  const bool is_new = stdfs::create_directories(folder, error);
  if (error) fail("{}: cannot create: {}", folder.native(), error.message());
  std::set<Path> made;
  try {
    for (const ViewFilePtr& file : plan.views.front().files) {
      made.insert(folder / *Path(file->path).begin());
      write_plain_file(*file, folder / file->path);
    }
  } catch (...) {
    for (const Path& path : made) stdfs::remove_all(path, error);
    if (is_new) stdfs::remove(folder, error);
    throw;
  }
}

}  // namespace graftfs
