#pragma once

#include <map>
#include <memory>

#include "overlay/source/folder.h"
#include "overlay/source/local/local_file.h"
#include "overlay/source/remote/listing.h"
#include "overlay/source/remote/location.h"

namespace graftfs {

// The Hub as one plan sees it: a revision stays at the commit it had when it was first named.
class Hub {
 public:
  // `files` says how to open the files in the user's Hub cache. Its cache, which may be null, also
  // takes the downloads.
  Hub(LocalFileOptions files, bool offline);

  // Returns the same object for the same commit and subfolder. Errors give only the cause.
  FolderPtr open(HubLocation location);

 private:
  RepositoryListing list(const std::string& repository, const std::string& revision);

  LocalFileOptions files_;
  std::shared_ptr<HubClient> client_;
  std::map<std::pair<std::string, std::string>, RepositoryListing>
      listings_;                              // By repository and revision.
  std::map<std::string, FolderPtr> folders_;  // By label.
};

}  // namespace graftfs
