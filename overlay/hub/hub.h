#pragma once

#include <map>
#include <memory>

#include "overlay/hub/listing.h"
#include "overlay/hub/location.h"
#include "overlay/source/folder.h"

namespace graftfs {

// The Hub as one plan sees it: a revision stays at the commit it had when it was first named.
class Hub {
 public:
  // `stash` may be null.
  explicit Hub(std::shared_ptr<Stash> stash);

  // The same object for the same commit and subfolder. Errors give only the cause.
  FolderPtr open(HubLocation location);

 private:
  std::shared_ptr<Stash> stash_;
  std::shared_ptr<HubClient> client_;
  std::map<std::pair<std::string, std::string>, RepositoryListing>
      listings_;                              // By repository and revision.
  std::map<std::string, FolderPtr> folders_;  // By label.
};

}  // namespace graftfs
