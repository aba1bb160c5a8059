#include "overlay/tensor/origins.h"

#include <algorithm>
#include <vector>

namespace graftfs {
namespace {

std::string_view folder_label(const SourceFile& file) {
  std::string_view label = file.facts().label;
  const size_t name_size = file.facts().name.size();
  if (label.size() > name_size + 1 && label.ends_with(file.facts().name))
    label.remove_suffix(name_size + 1);
  return label;
}

}  // namespace

std::string brief_origin(const Data& data) {
  if (const auto span = data.as_span()) return std::string(folder_label(*span->file));
  Needs needs;
  data.collect(0, data.size(), needs);
  std::vector<std::string_view> folders;
  for (const SourceSpan& span : needs.spans) {
    const std::string_view folder = folder_label(*span.file);
    if (std::ranges::find(folders, folder) == folders.end()) folders.push_back(folder);
  }
  std::string origin = data.origin();
  origin.resize(std::min(origin.find('('), origin.size()));
  for (size_t i = 0; i < folders.size(); ++i) origin.append(i == 0 ? "(" : ", ").append(folders[i]);
  return folders.empty() ? origin : origin + ')';
}

}  // namespace graftfs
