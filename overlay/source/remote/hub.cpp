#include "overlay/source/remote/hub.h"

#include <mutex>

#include "base/buffer.h"
#include "overlay/source/file_names.h"
#include "overlay/source/remote/hub_file.h"

namespace graftfs {
namespace {

// People edit the configs in their Hub cache, so small files are checked. Large ones are taken on
// their size, as huggingface_hub takes them.
bool is_sound_copy(const SourceFile& copy, const ListedFile& listed) {
  if (copy.facts().size != listed.size) return false;
  if (listed.size > HubFile::kSmallBytes || listed.hash.empty()) return true;
  Buffer content(listed.size);
  copy.read(0, content.bytes());
  return listed.has_hash(listed.start_hash().update(content.bytes()));
}

class HubFolder final : public Folder {
 public:
  // The revision of `location` is a commit.
  HubFolder(HubLocation location, const RepositoryListing& listing,
            std::shared_ptr<HubClient> client, LocalFileOptions options)
      : location_(std::move(location)),
        label_(location_.text()),
        client_(std::move(client)),
        options_(std::move(options)) {
    const std::string& part = location_.subfolder;
    if (listing.files.contains(part)) {
      prefix_ = part.substr(0, part.rfind('/') + 1);
      for (const std::string& path : parts_of_split(part))
        if (const auto file = listing.files.find(path); file != listing.files.end())
          files_.emplace(path.substr(prefix_.size()), file->second);
    } else {
      prefix_ = part.empty() ? "" : part + '/';
      for (const auto& [path, listed] : listing.files) {
        if (path.starts_with(prefix_)) files_.emplace(path.substr(prefix_.size()), listed);
      }
    }
    if (files_.empty()) fail("the repository has nothing at '/{}'", part);
    for (const auto& [name, listed] : files_) names_.push_back(name);
  }

  const std::string& label() const override { return label_; }
  const std::vector<std::string>& names() const override { return names_; }
  bool is_remote() const override { return true; }

  SourceFilePtr open(const std::string& name) override {
    const std::lock_guard lock(mutex_);
    SourceFilePtr& file = opened_[name];
    if (file) return file;
    HubLocation place = location_;
    place.subfolder = prefix_ + name;
    const auto listed = files_.find(name);
    if (listed == files_.end()) fail("{}: the file is missing", place.text());
    file = open_user_copy(name, place, listed->second);
    if (!file) file = open_remote(name, place, listed->second);
    return file;
  }

 private:
  SourceFilePtr open_user_copy(const std::string& name, const HubLocation& place,
                               const ListedFile& listed) const {
    const Path root = user_cache_folder(client_->settings(), place.repository);
    for (const Path& path :
         {root / "snapshots" / place.revision / place.subfolder, root / "blobs" / listed.hash}) {
      try {
        SourceFilePtr copy = open_local_file(path, name, place.text(), options_);
        if (is_sound_copy(*copy, listed)) return copy;
      } catch (const OutOfDescriptors&) {
        throw;
      } catch (const Error&) {
        continue;  // Absent or unreadable, so the Hub has to serve.
      }
    }
    return nullptr;
  }

  SourceFilePtr open_remote(const std::string& name, const HubLocation& place,
                            const ListedFile& listed) const {
    const std::string label = place.text();
    const std::optional<Digest> sha256 = parse_digest(listed.hash);
    const Digest identity =
        sha256 ? *sha256 : Hasher().add(label).add(listed.hash).add(listed.size).finish();
    return std::make_shared<HubFile>(
        SourceFile::Facts{name, label, listed.size, 0444, identity, sha256}, listed,
        client_->url(fmt::format("/{}/resolve/{}/{}", place.repository, place.revision,
                                 url_encode(place.subfolder, "/"))),
        client_, options_.cache, options_.journal);
  }

  HubLocation location_;
  std::string label_;
  std::string prefix_;  // What makes a name a path in the repository.
  std::map<std::string, ListedFile> files_;
  std::vector<std::string> names_;
  std::shared_ptr<HubClient> client_;
  LocalFileOptions options_;
  std::mutex mutex_;
  std::map<std::string, SourceFilePtr> opened_;
};

}  // namespace

// A journal records only the files, since its question names the commit.
void to_json(Json& list, const RepositoryListing& listing) {
  list = Json::array();
  for (const auto& [name, file] : listing.files)
    list.push_back(Json::array({name, file.size, file.hash}));
}

void from_json(const Json& list, RepositoryListing& listing) {
  for (const Json& file : list) listing.files[file.at(0)] = {file.at(1), file.at(2)};
}

Hub::Hub(LocalFileOptions files, bool offline) : files_(std::move(files)) {
  HubSettings settings = HubSettings::from_environment();
  settings.offline |= offline;
  client_ = std::make_shared<HubClient>(std::move(settings));
}

RepositoryListing Hub::list(const std::string& repository, const std::string& revision) {
  std::optional<RepositoryListing> found;
  const auto find = [&](const std::string& wanted) -> RepositoryListing& {
    if (!found) found = list_repository(*client_, files_.cache.get(), repository, wanted);
    return *found;
  };
  const std::string commit = files_.journal->recall(
      {"commit", repository, revision}, [&] { return find(revision).commit; },
      Journal::Holds::UntilReload);
  RepositoryListing listing = files_.journal->recall({"repository", repository, commit},
                                                     [&] { return std::move(find(commit)); });
  listing.commit = commit;
  return listing;
}

FolderPtr Hub::open(HubLocation location) {
  const std::pair key(location.repository, location.revision);
  if (!listings_.contains(key))
    listings_.emplace(key, list(location.repository, location.revision));
  const RepositoryListing& listing = listings_[key];
  location.revision = listing.commit;
  FolderPtr& folder = folders_[location.text()];
  if (!folder) folder = std::make_shared<HubFolder>(location, listing, client_, files_);
  return folder;
}

}  // namespace graftfs
