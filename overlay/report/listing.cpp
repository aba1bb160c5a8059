#include "overlay/report/listing.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/fold.h"
#include "base/text.h"
#include "overlay/dialect/dialect.h"
#include "overlay/model/pattern.h"
#include "overlay/report/table.h"
#include "overlay/tensor/origins.h"

namespace graftfs {
namespace {

uint64_t listed_bytes(const Listing& listing) {
  uint64_t bytes = 0;
  for (const ListedTensor& listed : listing.tensors) bytes += listed.entry->tensor.data()->size();
  return bytes;
}

[[noreturn]] void fail_unlisted(const Plan& plan, const std::string& pattern) {
  std::vector<std::string_view> names;
  for (const View& view : plan.views)
    for (const ViewFilePtr& file : view.files)
      for (const PlacedTensor& entry : file->tensors) names.push_back(entry.name());
  std::string hint;
  for (const std::string_view name : closest(pattern, names, 3))
    hint.append(hint.empty() ? "; the closest are " : ", ").append(name);
  fail("no tensor matches '{}', which must match a whole name{}", pattern, hint);
}

std::string tensor_rows(const Listing& listing, bool fold, const Terminal& terminal) {
  std::vector<FoldItem> items;
  items.reserve(listing.tensors.size());
  for (const ListedTensor& listed : listing.tensors) {
    const Tensor& tensor = listed.entry->tensor;
    FoldItem& item = items.emplace_back(FoldItem{listed.entry->name});
    if (fold)
      item.kind.append(dtype_name(tensor.dtype()))
          .append(shape_text(tensor.shape()))
          .append(brief_origin(*tensor.data()));
  }
  const std::vector<Fold> rows = fold ? fold_names(items) : unfolded_names(items);
  const auto table_with = [&](const char* last_heading, const auto& last_cell) {
    Table table({{"name"},
                 {"dtype"},
                 {"shape"},
                 {"size", Column::Kind::Number},
                 {last_heading, Column::Kind::Text, Colour::Dim}});
    for (const Fold& row : rows) {
      const Tensor& tensor = listing.tensors[row.members.front()].entry->tensor;
      table.add({row.text, std::string(dtype_name(tensor.dtype())), shape_text(tensor.shape()),
                 human_size(tensor.data()->size() * row.members.size()),
                 last_cell(*tensor.data())});
    }
    return table;
  };

  Table table = table_with(
      "origin", [&](const Data& data) { return fold ? brief_origin(data) : data.origin(); });
  if (table.fits(terminal)) return table.render(terminal);

  // Origins are long and few, so on a narrow terminal they become footnotes.
  std::map<std::string, std::string> marks;
  std::string footnotes;
  table = table_with("from", [&](const Data& data) {
    const auto [mark, is_new] = marks.try_emplace(brief_origin(data));
    if (is_new) {
      mark->second = fmt::format("({})", marks.size());
      footnotes += terminal.wrap(mark->second + ' ', mark->first, Colour::Dim);
    }
    return mark->second;
  });
  if (marks.size() > 1) return table.render(terminal) + '\n' + footnotes;
  return table_with("", [](const Data&) { return std::string(); }).render(terminal) + '\n' +
         terminal.wrap("from ", marks.begin()->first);
}

// A backslash is doubled, so that a field can be read back.
std::string tsv_field(std::string_view text) {
  std::string doubled;
  for (const char character : text) doubled.append(character == '\\' ? 2 : 1, character);
  return printable(doubled);
}

}  // namespace

Listing list_view(const View& view) {
  Listing listing{&view, {}};
  for (const ViewFilePtr& file : view.files)
    for (const PlacedTensor& entry : file->tensors)
      listing.tensors.push_back({entry.named.get(), file.get()});
  std::ranges::stable_sort(listing.tensors, natural_less, [](const ListedTensor& listed) {
    return std::string_view(listed.entry->name);
  });
  return listing;
}

std::vector<Listing> list_views(const Plan& plan, const std::optional<std::string>& pattern) {
  std::vector<Listing> listings;
  listings.reserve(plan.views.size());
  for (const View& view : plan.views) listings.push_back(list_view(view));
  if (!pattern) return listings;
  Pattern wanted(*pattern);
  for (const Listing& listing : listings)
    wanted.prefer_literal(
        listing.tensors, [](const ListedTensor& listed) -> auto& { return listed.entry->name; });
  bool found = false;
  for (Listing& listing : listings) {
    std::erase_if(listing.tensors,
                  [&](const ListedTensor& listed) { return !wanted.matches(listed.entry->name); });
    found = found || !listing.tensors.empty();
  }
  if (!found) fail_unlisted(plan, *pattern);
  return listings;
}

std::string listing_text(const std::vector<Listing>& listings, bool fold,
                         const Terminal& terminal) {
  std::string text;
  for (const Listing& listing : listings) {
    if (!text.empty()) text += '\n';
    if (listings.size() > 1)
      text += terminal.paint(Colour::Bold, "View " + listing.view->name) + '\n';
    if (!listing.tensors.empty()) text += tensor_rows(listing, fold, terminal);
    text += fmt::format("{}, {}\n", count_of(listing.tensors.size(), "tensor"),
                        human_size(listed_bytes(listing)));
  }
  return text;
}

void put_tensors(JsonWriter& writer, const Listing& listing) {
  writer.open_list("tensors");
  // One object is reused for every row, which is much faster than building each.
  Json row = {{"name", {}},  {"dtype", {}}, {"shape", {}},
              {"bytes", {}}, {"file", {}},  {"origin", {}}};
  for (const auto& [entry, file] : listing.tensors) {
    row["name"] = entry->name;
    row["dtype"] = dtype_name(entry->tensor.dtype());
    row["shape"] = entry->tensor.shape();
    row["bytes"] = entry->tensor.data()->size();
    row["file"] = file->path;
    row["origin"] = entry->tensor.data()->origin();
    writer.append(row);
  }
  writer.close();
}

void write_listing_json(const std::vector<Listing>& listings, const TextSink& sink) {
  JsonWriter writer(sink);
  writer.open_list("views");
  for (const Listing& listing : listings) {
    writer.open_object();
    writer.put("name", listing.view->name);
    writer.put("bytes", listed_bytes(listing));
    const Checkpoint& model = listing.view->checkpoint;
    if (const Json header = model.dialect->header(model); !header.is_null())
      writer.put_document("metadata", header);
    put_tensors(writer, listing);
    writer.close();
  }
  writer.finish();
}

std::string tensors_tsv(const View& view) {
  std::string text = "name\tdtype\tshape\tbytes\tfile\torigin\n";
  const Listing listing = list_view(view);
  for (const auto& [entry, file] : listing.tensors) {
    const Tensor& tensor = entry->tensor;
    text +=
        fmt::format("{}\t{}\t{}\t{}\t{}\t{}\n", tsv_field(entry->name), dtype_name(tensor.dtype()),
                    shape_text(tensor.shape()), tensor.data()->size(), tsv_field(file->path),
                    tsv_field(tensor.data()->origin()));
  }
  return text;
}

}  // namespace graftfs
