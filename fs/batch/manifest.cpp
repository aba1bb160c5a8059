#include "fs/batch/manifest.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <optional>

#include "base/error.h"
#include "base/parallel.h"
#include "base/progress.h"
#include "base/text.h"
#include "overlay/dialect/dialect.h"
#include "overlay/report/json_writer.h"
#include "overlay/report/listing.h"
#include "overlay/source/file_hash.h"
#include "overlay/source/file_names.h"
#include "overlay/source/local/local_file.h"

namespace graftfs {
namespace {

constexpr int kManifestFormat = 1;

struct SourceRecord {
  const SourceFile* file;
  std::optional<Digest> sha256;
};

// Configs and indexes decide what a view holds, even when none of their bytes is served.
bool steers_planning(std::string_view name, const Folder& folder) {
  const bool is_torch =
      name.ends_with(".bin.index.json") && top_level_files(folder, kShardEnding).empty();
  return name == kConfigFile || name == "adapter_config.json" ||
         ((name.ends_with(kIndexEnding) || is_torch) && name.find('/') == std::string_view::npos);
}

// The result is keyed by label. The commit in a Hub folder's label already fixes the files that
// steer planning.
std::map<std::string_view, SourceRecord> used_sources(const Plan& plan) {
  std::map<std::string_view, SourceRecord> sources;
  const auto add = [&](const SourceFile* file) {
    sources.emplace(file->facts().label, SourceRecord{file, file->facts().sha256});
  };
  for (const SourceUse& use : source_uses(all_files(plan))) add(use.file);
  const auto fills_header = [&](const std::string& name) {
    return std::ranges::any_of(
        plan.views, [&](const View& view) { return view.checkpoint.dialect->fills_header(name); });
  };
  for (const FolderPtr& folder : plan.folders)
    for (const std::string& name : folder->names())
      if (!folder->is_remote() && (steers_planning(name, *folder) || fills_header(name)))
        add(folder->open(name).get());
  return sources;
}

std::map<std::string_view, SourceRecord> hashed_sources(const Plan& plan, const FileHashes& hashes,
                                                        CacheStore* cache, unsigned threads) {
  std::map<std::string_view, SourceRecord> sources = used_sources(plan);
  for (const auto& [file, sha256] : hashes)
    if (const SourceFile* whole = file->whole_source())
      sources[whole->facts().label] = {whole, sha256};

  std::vector<const SourceFile*> unknown;
  for (const auto& [label, source] : sources)
    if (!source.sha256 && source.file->missing_bytes({{0, source.file->facts().size}}) == 0)
      unknown.push_back(source.file);
  const std::vector<Digest> found = file_sha256s(unknown, cache, threads);
  for (size_t i = 0; i < unknown.size(); ++i)
    sources.at(unknown[i]->facts().label).sha256 = found[i];
  return sources;
}

Json pin_json(uint64_t size, const std::optional<Digest>& sha256) {
  return {{"size", size}, {"sha256", sha256 ? Json(to_hex(*sha256)) : Json()}};
}

void put_pins(JsonWriter& writer, const View& view, const FileHashes& hashes, bool from_root) {
  for (const ViewFilePtr& file : view.files)
    if (const auto hash = hashes.find(file.get()); hash != hashes.end())
      writer.put(from_root ? view.path_of(*file) : file->path, pin_json(file->size, hash->second));
}

}  // namespace

void check_manifest_path(const Plan& plan, const Path& path) {
  const Path place = std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  // A source's file may be a link that leads out of it, and the link is what would be replaced.
  const Path folder =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path).parent_path());
  std::error_code unequal;
  const bool is_source = std::ranges::any_of(used_sources(plan), [&](const auto& source) {
    const File* local = source.second.file->local();
    return local != nullptr && std::filesystem::equivalent(local->path(), place, unequal);
  });
  if (is_source || std::ranges::any_of(plan.inputs, [&](const Path& input) {
        return is_within(place, input) || is_within(folder, input);
      }))
    fail("{}: the manifest would change an input of the view; put it elsewhere", path.string());
  if (std::filesystem::exists(place) && !std::filesystem::is_regular_file(place))
    fail("{}: the manifest must be a regular file", path.string());
  if (::access((folder / ".").c_str(), W_OK | X_OK) != 0) fail_errno(path, "write the manifest");
}

void write_manifest(const Plan& plan, const FileHashes& hashes, const Path& path, CacheStore* cache,
                    unsigned threads) {
  std::string text;
  JsonWriter writer([&](std::string_view piece) { text += piece; });
  writer.put("format", kManifestFormat);
  writer.put("version", GRAFTFS_VERSION);
  writer.put_document("recipe", plan.basis.recipe->document.json());
  if (const Node& steps = plan.basis.recipe->flag_steps; !steps.is_null())
    writer.put_document("flag_steps", steps.json());
  if (const Variables& settings = plan.basis.recipe->settings; !settings.empty())
    writer.put_document("set", Node::of_map({settings.begin(), settings.end()}, "").json());
  if (!plan.basis.merge_configs.empty()) {
    writer.open_object("merge_configs");
    for (const auto& [file, config] : plan.basis.merge_configs)
      writer.put_document(printable(file.lexically_relative(plan.basis.recipe->base).native()),
                          config.json());
    writer.close();
  }
  writer.open_object("sources");
  for (const auto& [label, source] : hashed_sources(plan, hashes, cache, threads))
    writer.put(label, pin_json(source.file->facts().size, source.sha256));
  writer.close();
  writer.open_object("files");
  const Plan once = without_repeats(plan);
  for (const View& view : once.views) put_pins(writer, view, hashes, true);
  writer.close();
  writer.open_object("views");
  for (const View& view : plan.views) {
    writer.open_object(view.name);
    writer.open_object("files");
    put_pins(writer, view, hashes, false);
    writer.close();
    put_tensors(writer, list_view(view));
    writer.close();
  }
  writer.finish();
  const mode_t mask = ::umask(0077);
  ::umask(mask);
  replace_file(path, text, (mode_of_record(all_files(plan), plan.basis) | S_IWUSR) & ~mask);
}

void add_manifest(const Plan& plan, const Path& folder, CacheStore* cache, unsigned threads) {
  std::vector<std::pair<const ViewFile*, Path>> files;
  uint64_t total = 0;
  for (const auto& [path, file] : files_by_path(plan)) {
    // The new manifest replaces one that an earlier export left.
    if (path == kManifestFile) continue;
    files.emplace_back(file.get(), folder / path);
    total += file->size;
  }
  std::vector<Digest> digests(files.size());
  {
    Progress progress("hashing", total);
    parallel_for(files.size(), threads, [&](size_t i) {
      digests[i] = hash_content(*open_local_file(files[i].second, "", files[i].second), progress);
    });
  }
  FileHashes hashes;
  for (size_t i = 0; i < files.size(); ++i) hashes.emplace(files[i].first, digests[i]);
  write_manifest(plan, hashes, folder / kManifestFile, cache, threads);
}

}  // namespace graftfs
