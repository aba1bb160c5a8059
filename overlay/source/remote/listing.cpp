#include "overlay/source/remote/listing.h"

#include <set>

#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "overlay/source/remote/location.h"

namespace graftfs {
namespace {

constexpr size_t kMaxListedFiles = 200'000;
constexpr size_t kMaxListingPages = 10'000;
constexpr uint64_t kMaxListedFileBytes = uint64_t{1} << 50;

std::string listed_text(const Json& object, std::string_view path) {
  const Json* value = find_path(object, path);
  return value != nullptr && value->is_string() ? value->get<std::string>() : std::string();
}

Json parse_hub_reply(const std::string& body) {
  try {
    return parse_json(body, "reply");
  } catch (const Error&) {
    throw HubUnavailable("the server's reply is not JSON; check HF_ENDPOINT and any proxy");
  }
}

void add_listed_file(RepositoryListing& listing, const std::string& name, ListedFile file) {
  if (!is_plain_relative_path(name)) {
    fail("the listing names '{}', which is not a path inside the repository", printable(name));
  }
  if (!listing.files.emplace(name, std::move(file)).second) {
    fail("the listing names '{}' twice", printable(name));
  }
  if (listing.files.size() > kMaxListedFiles) {
    fail("the repository has more than {}; download the ones you need",
         count_of(kMaxListedFiles, "file"));
  }
}

void add_listing_page(RepositoryListing& listing, const Json& page) {
  if (!page.is_array()) fail("the listing is not a list of files; check HF_ENDPOINT");
  for (const Json& item : page) {
    if (listed_text(item, "type") != "file") continue;
    const std::string name = listed_text(item, "path");
    const Json* lfs = find_path(item, "lfs");
    const bool large = lfs != nullptr && lfs->is_object();
    const Json* size = find_path(large && lfs->contains("size") ? *lfs : item, "size");
    if (size == nullptr || !size->is_number_integer() || *size < 0 || *size > kMaxListedFileBytes) {
      fail("the listing gives no usable size for '{}'", printable(name));
    }
    // The Hub masks the hashes of a gated repository from those who have no access.
    std::string hash = listed_text(large ? *lfs : item, "oid");
    if (large) {
      const auto sha256 = parse_digest(hash);
      hash = sha256 ? to_hex(*sha256) : "";
    } else if (!is_git_hash(hash)) {
      hash.clear();
    }
    add_listed_file(listing, name, {size->get<uint64_t>(), std::move(hash)});
  }
}

void check_no_file_is_a_folder(const RepositoryListing& listing) {
  for (const auto& [name, file] : listing.files) {
    const auto below = listing.files.lower_bound(name + '/');
    if (below != listing.files.end() && below->first.starts_with(name + '/')) {
      fail("the listing has '{}' as both a file and a folder", printable(name));
    }
  }
}

// The note has the form that the Hub sends, so that one parser reads both.
std::string listing_note(const RepositoryListing& listing) {
  Json items = Json::array();
  for (const auto& [name, file] : listing.files) {
    Json item = {{"type", "file"}, {"path", name}, {"size", file.size}};
    (parse_digest(file.hash) ? item["lfs"]["oid"] : item["oid"]) = file.hash;
    items.push_back(std::move(item));
  }
  return items.dump();
}

class RepositoryLister {
 public:
  RepositoryLister(HubClient& client, CacheStore* cache, const std::string& repository)
      : client_(client),
        cache_(cache),
        repository_(repository),
        user_cache_(user_cache_folder(client.settings(), repository)) {}

  RepositoryListing from_hub(const std::string& revision, bool may_retry) {
    const std::string commit = is_git_hash(revision) ? revision : fetch_commit(revision, may_retry);
    std::optional<RepositoryListing> listing = remembered(commit);
    if (!listing) {
      listing = fetch_files(commit, may_retry || !is_git_hash(revision));
      remember("files", commit, listing_note(*listing));
    }
    if (recall("commit", revision) != commit) remember("commit", revision, commit);
    return std::move(*listing);
  }

  std::optional<RepositoryListing> from_caches(const std::string& revision) const {
    std::vector<std::string> commits{revision};
    if (!is_git_hash(revision)) commits = {recall("commit", revision), user_ref(revision)};
    for (const std::string& commit : commits) {
      if (!is_git_hash(commit)) continue;
      if (auto listing = remembered(commit)) return listing;
      if (auto listing = user_snapshot(commit)) return listing;
    }
    return std::nullopt;
  }

 private:
  Url api(std::string_view route) const {
    return client_.url(fmt::format("/api/models/{}/{}", repository_, route));
  }

  std::string fetch_commit(const std::string& revision, bool may_retry) {
    const auto page = client_.get_page(api("revision/" + url_encode(revision)), may_retry);
    std::string commit = listed_text(parse_hub_reply(page.body), "sha");
    if (!is_git_hash(commit)) fail("the server names no commit; check HF_ENDPOINT");
    return commit;
  }

  RepositoryListing fetch_files(const std::string& commit, bool may_retry) {
    RepositoryListing listing{commit};
    std::set<std::string> visited;
    std::optional<Url> url = api("tree/" + commit + "?recursive=true&expand=false");
    while (url) {
      if (!visited.insert(url->text).second || visited.size() > kMaxListingPages) {
        fail("the pages of the listing never end; check HF_ENDPOINT");
      }
      auto page = client_.get_page(*url, may_retry || visited.size() > 1);
      add_listing_page(listing, parse_hub_reply(page.body));
      url = std::move(page.next);
    }
    check_no_file_is_a_folder(listing);
    return listing;
  }

  Digest note_key(std::string_view kind, const std::string& revision) const {
    return Hasher().add("hub").add(kind).add(repository_).add(revision).finish();
  }

  std::string recall(std::string_view kind, const std::string& revision) const {
    return cache_ != nullptr ? cache_->recall(note_key(kind, revision)).value_or("") : "";
  }

  void remember(std::string_view kind, const std::string& revision, std::string_view note) const {
    if (cache_ != nullptr) cache_->remember(note_key(kind, revision), note);
  }

  std::optional<RepositoryListing> remembered(const std::string& commit) const {
    const std::string note = recall("files", commit);
    if (note.empty()) return std::nullopt;
    RepositoryListing listing{commit};
    add_listing_page(listing, parse_json(note, "the cached listing"));
    return listing;
  }

  std::string user_ref(const std::string& revision) const {
    const Path ref = user_cache_ / "refs" / revision;
    std::error_code absent;
    if (!std::filesystem::is_regular_file(ref, absent)) return {};
    const std::string text = read_file(ref, kKiB);
    return text.substr(0, text.find_first_of("\r\n"));
  }

  std::optional<RepositoryListing> user_snapshot(const std::string& commit) const {
    const Path snapshot = user_cache_ / "snapshots" / commit;
    RepositoryListing listing{commit};
    std::error_code absent;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(snapshot, absent)) {
      if (!entry.is_regular_file(absent) || entry.path().extension() == ".incomplete") continue;
      add_listed_file(listing, entry.path().lexically_relative(snapshot), {entry.file_size()});
    }
    if (listing.files.empty()) return std::nullopt;
    return listing;
  }

  HubClient& client_;
  CacheStore* cache_;
  const std::string& repository_;
  Path user_cache_;
};

}  // namespace

Hasher ListedFile::start_hash() const {
  Hasher hasher(is_git_hash(hash));
  if (is_git_hash(hash)) hasher.update(bytes_of(fmt::format("blob {}", size) + '\0'));
  return hasher;
}

Path user_cache_folder(const HubSettings& settings, const std::string& repository) {
  const size_t slash = repository.find('/');
  return settings.user_cache /
         fmt::format("models--{}--{}", repository.substr(0, slash), repository.substr(slash + 1));
}

RepositoryListing list_repository(HubClient& client, CacheStore* cache,
                                  const std::string& repository, const std::string& revision) {
  RepositoryLister lister(client, cache, repository);
  std::optional<RepositoryListing> cached = lister.from_caches(revision);
  try {
    return lister.from_hub(revision, /*may_retry=*/!cached);
  } catch (const HubUnavailable& error) {
    if (!cached) throw;
    if (!client.settings().offline) {
      logger().warn("{}: the Hub does not answer; using the cached commit {}", repository,
                    cached->commit);
      logger().debug("{}", error.what());
    }
    return std::move(*cached);
  }
}

}  // namespace graftfs
