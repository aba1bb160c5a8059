#pragma once

// What a card says of the models that a folder is made of, and of their licences.

#include "overlay/plan/plan.h"
#include "overlay/plan/source_card.h"

namespace graftfs {

struct CreditedSource {
  ModelOrigin origin;
  const SourceCard* card;
  std::vector<ViewFilePtr> licence_files = {};
};

// Adds the source's licence files to it and to the folder's `files`. One whose name another's has
// taken gets a number.
void find_licence_files(CreditedSource& source, FilesByPath& files);

// Returns the lines of the front matter.
std::string licence_keys(const std::vector<CreditedSource>& sources);

std::string credits_table(const std::vector<CreditedSource>& sources);

}  // namespace graftfs
