#include "overlay/plan/thin_plan.h"

#include <algorithm>

#include "base/buffer.h"
#include "base/text.h"
#include "overlay/plan/source_card.h"
#include "overlay/plan/thin_record.h"
#include "overlay/source/file_hash.h"
#include "overlay/source/file_names.h"
#include "overlay/source/local/local_folder.h"

namespace graftfs {
namespace {

constexpr size_t kMaxThinChain = 8;

// By the label of a source file.
using RecordedIdentities = std::map<std::string, Digest>;

ViewFilePtr file_at(const View& view, const std::string& path) {
  const auto found = std::ranges::lower_bound(view.files, path, {}, &ViewFile::path);
  return found != view.files.end() && (*found)->path == path ? *found : nullptr;
}

bool has_digest(const ViewFilePtr& file, const ThinEntry& entry) {
  return file && file->digest == entry.digest;
}

void give_identities(Folder& folder, const RecordedIdentities& identities) {
  std::set<Path> names;
  for (const auto& [label, identity] : identities) names.insert(Path(label).filename());
  for (const std::string& name : folder.names()) {
    if (!names.contains(Path(name).filename())) continue;
    try {
      const SourceFilePtr file = folder.open(name);
      if (const auto known = identities.find(file->facts().label); known != identities.end())
        file->identify_by(known->second);
    } catch (const Error&) {
      continue;  // It is another file of the same name, or the plan will say what is wrong.
    }
  }
}

// A file's digest rests on the identities of its sources. Those change with a touch or a copy, so a
// digest that differs proves nothing. The file is still the same if each source has its recorded
// hash, and a second plan, in which they have their old identities, gives the old digest. Nothing
// is read through that plan, so a record cannot bring wrong bytes into the cache.
class ThinFolder {
 public:
  ThinFolder(const Path& path, PlanOptions options)
      : folder_(path.parent_path()),
        label_(path),
        options_(std::move(options)),
        journal_(*options_.sources.journal) {
    SourceOptions& sources = options_.sources;
    if (!sources.destination.empty() && is_within(path, sources.destination))
      throw InputInDestination(
          fmt::format("the input {} lies under the mount point or export folder {}", label_,
                      sources.destination.native()));
    if (std::ranges::count(sources.thin_chain, path) > 0)
      fail("{}: thin folders refer to each other in a circle", label_);
    if (sources.thin_chain.size() == kMaxThinChain)
      fail("{}: thin folders are built on each other over {} deep", label_, kMaxThinChain);
    sources.thin_chain.push_back(path);
    options_.watched.add_file(path);
    record_ = parse_thin_record(
        journal_.read_file(path, kMaxJsonBytes, Journal::Holds::UntilReload), label_);
    if (options_.view && options_.view != "." && options_.view != record_.view)
      fail("--view: the thin folder {} has only the view '{}'", folder_.native(), record_.view);
    options_.view = record_.view;
    options_.finds_all_inputs = options_.leaves_out_folders = options_.allows_no_views = false;
  }

  Plan plan(const Target& target) && {
    const auto recipe = std::make_shared<Recipe>(Recipe{.document = record_.recipe,
                                                        .flag_steps = record_.flag_steps,
                                                        .file = label_,
                                                        .base = folder_,
                                                        .working_folder = folder_,
                                                        .watched = options_.watched,
                                                        .meanings = record_.meanings});
    parse_views(*recipe, journal_);
    if (target.loader) recipe->checked_for = loader_named(*target.loader);
    for (ViewRecipe& view : recipe->views)
      std::ranges::copy(target.allowed, std::back_inserter(view.allowed));
    recipe_ = recipe;
    Plan planned = plan_recipe(recipe_, label_, options_);
    View& view = planned.views.front();
    // Another folder's second plan only compares digests of its own.
    if (!options_.sources.on_open)
      journal_.recall({"thin check", label_}, [&] {
        check_copies();
        check_weights(view);
        return true;
      });
    keep_recorded_files(view);
    return planned;
  }

 private:
  [[noreturn]] void refuse(std::string_view path, std::string_view cause) const {
    throw LocatedError(
        fmt::format("{}: {} {}; restore it, or make the thin folder anew", label_, path, cause));
  }

  // Loaders read these copies, and graftfs its own plan. A copy may be absent.
  void check_copies() const {
    for (const ThinEntry& entry : record_.files) {
      const Path path = folder_ / entry.path;
      std::error_code absent;
      const uint64_t size = std::filesystem::file_size(path, absent);
      if (absent) continue;
      if (size != entry.size ||
          (entry.sha256 &&
           Hasher().update(bytes_of(read_file(path, kMaxJsonBytes))).finish() != entry.sha256))
        fail(
            "{}: it has been edited, so it may no longer fit the weights; restore it, or make the "
            "change in the recipe and the thin folder anew",
            path.native());
    }
  }

  // Also checks the other files that have no SHA-256.
  void check_weights(const View& view) const {
    std::vector<const ThinEntry*> unproven;
    std::set<std::string_view> weights;
    for (const ThinEntry& entry : record_.weights) {
      weights.insert(entry.path);
      if (!has_digest(file_at(view, entry.path), entry)) unproven.push_back(&entry);
    }
    for (const ThinEntry& entry : record_.files)
      if (!entry.sha256 && !has_digest(file_at(view, entry.path), entry))
        unproven.push_back(&entry);

    if (!unproven.empty()) {
      std::vector<ViewFilePtr> files;
      for (const ThinEntry* entry : unproven)
        if (const ViewFilePtr file = file_at(view, entry->path)) files.push_back(file);
      const Plan old = plan_with(check_sources(files));
      for (const ThinEntry* entry : unproven)
        if (!has_digest(file_at(old.views.front(), entry->path), *entry))
          refuse_other_bytes(view, entry->path);
    }
    for (const ViewFilePtr& file : view.files)
      if (!file->tensors.empty() && !weights.contains(file->path))
        refuse_other_bytes(view, file->path);
  }

  [[noreturn]] void refuse_other_bytes(const View& view, const std::string& path) const {
    // A small file that has changed is the likely cause.
    for (const ThinEntry& entry : record_.files)
      if (entry.sha256 && !entry.path.ends_with(kIndexEnding)) small_file(view, entry);
    throw LocatedError(fmt::format(
        "{}: {} would now have other bytes, since a config or the list of files of a source has "
        "changed, {}; make the thin folder anew",
        label_, path,
        record_.version == GRAFTFS_VERSION
            ? "or this record was edited"
            : fmt::format("or graftfs {} made it in another way", printable(record_.version))));
  }

  // Throws unless the sources of the files have their old bytes.
  RecordedIdentities check_sources(const std::vector<ViewFilePtr>& files) const {
    std::map<std::string, const ThinEntry*> recorded;
    for (const ThinEntry& entry : record_.sources)
      recorded.emplace(thin_source_name(entry.path), &entry);
    RecordedIdentities identities;
    std::vector<const SourceFile*> unknown;
    std::vector<Digest> wanted;
    for (const SourceUse& use : source_uses(files)) {
      const SourceFile::Facts& facts = use.file->facts();
      const auto found = recorded.find(thin_source_name(facts.label));
      if (found == recorded.end())
        throw LocatedError(fmt::format(
            "{}: the view would now read {}, as it did not before; make the thin folder anew",
            label_, facts.label));
      const ThinEntry& entry = *found->second;
      identities.emplace(facts.label, entry.digest);
      if (facts.size != entry.size)
        refuse(facts.label,
               fmt::format("has changed: its size is {}, and was {}", facts.size, entry.size));
      if (facts.identity == entry.digest) continue;
      if (entry.sha256) {
        unknown.push_back(use.file);
        wanted.push_back(*entry.sha256);
      } else if (!use.file->is_download()) {  // A commit fixes the bytes of a download.
        throw LocatedError(fmt::format(
            "{}: {} has changed or been replaced; make the thin folder anew, with `export --thin` "
            "if it is to outlast a touch or a copy of its sources",
            label_, facts.label));
      }
    }
    const std::vector<Digest> hashes =
        file_sha256s(unknown, options_.sources.cache.get(), options_.sources.threads);
    for (size_t i = 0; i < unknown.size(); ++i)
      if (hashes[i] != wanted[i])
        refuse(unknown[i]->facts().label, fmt::format("has changed: its SHA-256 is {}, and was {}",
                                                      to_hex(hashes[i]), to_hex(wanted[i])));
    return identities;
  }

  Plan plan_with(const RecordedIdentities& identities) const {
    PlanOptions options{.sources = options_.sources, .view = options_.view};
    options.sources.reads_data = false;
    options.sources.journal = std::make_shared<Journal>();
    options.sources.on_open = [&](Folder& folder) { give_identities(folder, identities); };
    return plan_recipe(recipe_, label_, options);
  }

  // A source's model card may change, since the folder has a copy and no answer depends on it.
  ViewFilePtr small_file(const View& view, const ThinEntry& entry) const {
    ViewFilePtr file = file_at(view, entry.path);
    if (has_digest(file, entry) ||
        (file && file->size == entry.size && content_sha256(*file) == entry.sha256))
      return file;
    const Path copy = folder_ / entry.path;
    if (describes_training(entry.path) && journal_.exists(copy)) {
      const mode_t mode = journal_.recall({"mode", copy.native()}, [&] {
        return static_cast<mode_t>(std::filesystem::status(copy).permissions()) & 0444U;
      });
      file = plain_file(entry.path, inline_data(journal_.read_file(copy, kMaxJsonBytes), mode));
      if (content_sha256(*file) == entry.sha256) return file;
    }
    if (view.output.card && entry.path == kCardFile) return file;
    if (!file) refuse(entry.path, "is no longer among the files of its sources");
    const SourceFile* source = file->whole_source();
    refuse(entry.path,
           fmt::format("would now have other bytes, since {} or this record has changed",
                       source != nullptr ? source->facts().label : "a file that it is made from"));
  }

  // Files that the sources have gained are no part of the view.
  void keep_recorded_files(View& view) const {
    std::vector<ViewFilePtr> files;
    std::set<std::string_view> paths;
    for (const std::vector<ThinEntry>* list : {&record_.weights, &record_.files}) {
      for (const ThinEntry& entry : *list) {
        const ViewFilePtr planned = file_at(view, entry.path);
        const bool is_small = entry.sha256 && list == &record_.files;
        const ViewFilePtr file = is_small ? small_file(view, entry) : planned;
        if (!file || !paths.insert(entry.path).second) continue;
        if (file != planned)
          view.checkpoint.files[entry.path] = {
              nullptr, file->extents.empty() ? inline_data("") : file->extents.front().data};
        files.push_back(file);
      }
    }
    std::erase_if(view.checkpoint.files,
                  [&](const auto& file) { return !paths.contains(file.first); });
    std::ranges::sort(files, {}, &ViewFile::path);
    view.files = std::move(files);
  }

  const Path folder_;
  const std::string label_;
  PlanOptions options_;
  Journal& journal_;
  ThinRecord record_;
  std::shared_ptr<const Recipe> recipe_;
};

}  // namespace

Plan plan_thin_folder(const Path& record, const Target& target, const PlanOptions& options) {
  return ThinFolder(record, options).plan(target);
}

Checkpoint load_thin_folder(const Path& record, Sources& sources) {
  Plan plan = plan_thin_folder(record, {}, {.sources = sources.options(), .keeps_tensors = true});
  sources.adopt(plan.folders, plan.inputs);
  View& view = plan.views.front();
  for (const SharedTensor& entry : view.tensors)
    view.checkpoint.tensors.emplace(entry->name, entry->tensor);
  return std::move(view.checkpoint);
}

Digest content_sha256(const ViewFile& file) {
  Hasher hasher;
  Buffer buffer(std::min(file.size, kMiB));
  for (uint64_t offset = 0; offset < file.size; offset += kMiB) {
    const Bytes piece = buffer.bytes().first(std::min(kMiB, file.size - offset));
    file.read(offset, piece);
    hasher.update(piece);
  }
  return hasher.finish();
}

}  // namespace graftfs
