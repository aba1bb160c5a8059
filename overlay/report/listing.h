#pragma once

// What `ls` shows: the tensors as a view's files hold them.

#include <optional>
#include <string>

#include "overlay/plan/plan.h"
#include "overlay/report/json_writer.h"
#include "overlay/report/terminal.h"

namespace graftfs {

struct ListedTensor {
  const NamedTensor* entry;
  const ViewFile* file;
};

struct Listing {
  const View* view;
  std::vector<ListedTensor> tensors;  // In natural order.
};

Listing list_view(const View& view);

// Returns a listing for each view. Throws if the pattern matches no tensor in any of them.
std::vector<Listing> list_views(const Plan& plan, const std::optional<std::string>& pattern);

std::string listing_text(const std::vector<Listing>& listings, bool fold, const Terminal& terminal);
void write_listing_json(const std::vector<Listing>& listings, const TextSink& sink);

// Writes the list "tensors" into the object that is open.
void put_tensors(JsonWriter& writer, const Listing& listing);

// Returns a line of headings, then name, dtype, shape, bytes, file and origin for each tensor.
std::string tensors_tsv(const View& view);

}  // namespace graftfs
