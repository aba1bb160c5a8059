#pragma once

#include <map>
#include <string>

#include "overlay/source/cache_store.h"
#include "overlay/source/remote/client.h"

namespace graftfs {

struct ListedFile {
  uint64_t size;
  // In hex: the SHA-256 of a large (LFS) file, git's SHA-1 of any other, or empty if unknown.
  std::string hash;

  // Give the hasher the file's bytes, and then pass it to has_hash(). That accepts any bytes if
  // `hash` is empty.
  Hasher start_hash() const;
  bool has_hash(Hasher& content) const { return to_hex(content.finish()).starts_with(hash); }
};

// A repository at one commit.
struct RepositoryListing {
  std::string commit;
  std::map<std::string, ListedFile> files;  // Every name is a plain relative path.
};

// Asks the Hub which commit the revision is. If the Hub is out of reach, takes what `cache`
// (which may be null) remembers, or else what the user's Hub cache holds.
RepositoryListing list_repository(HubClient& client, CacheStore* cache,
                                  const std::string& repository, const std::string& revision);

// The repository's folder in the user's Hub cache.
Path user_cache_folder(const HubSettings& settings, const std::string& repository);

}  // namespace graftfs
