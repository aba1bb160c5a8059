#include "overlay/format/gguf_files.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// Ollama keeps models under their hashes, without an ending.
bool starts_as_gguf(const SourceFile& file) {
  std::string start(std::min<uint64_t>(file.facts().size, kGgufMagic.size()), '\0');
  file.read(0, std::as_writable_bytes(std::span(start)));
  return start == kGgufMagic;
}

bool is_companion(const std::string& name) {
  return contains_any(lower_case(name), {"mmproj", "imatrix"});
}

void refuse_companion(const GgufModel& model) {
  const Json type = gguf_scalar(model.keys, "general.type");
  if (type == "imatrix") fail("this is an imatrix and not a model; graftfs quantizes without one");
  if (model.architecture() == "clip")
    fail(
        "this is a vision or audio projector (mmproj) and not a model; give it to llama.cpp as it "
        "is");
  if (model.architecture().empty()) fail("it has no {}", kGgufArchitectureKey);
}

void check_part(const GgufKeys& keys, size_t number, size_t count, uint64_t tensors) {
  const Json claimed = gguf_scalar(keys, "split.count");
  // llama-gguf-split leaves a count of 0 in what it has joined.
  if (count == 1 && (claimed.is_null() || claimed == 0)) return;
  if (!claimed.is_number()) fail("it is named as a part of a split model, but has no split.count");
  if (claimed != count)
    fail(
        "its split.count is {}, but its name makes it one of {}; keep the names "
        "NAME-00001-of-0000N.gguf",
        claimed.dump(), count_of(count, "file"));
  if (gguf_scalar(keys, "split.no") != number)
    fail("its split.no does not make it part {}, as its name does", number + 1);
  if (gguf_scalar(keys, "split.tensors.count") != tensors)
    fail("its split.tensors.count is not the {} that the parts hold; are they of different splits?",
         count_of(tensors, "tensor"));
}

}  // namespace

std::optional<WeightFiles> find_gguf_files(Folder& folder) {
  const std::vector<std::string>& all = folder.names();
  std::vector<std::string> names = top_level_files(folder, kGgufEnding);
  if (names.empty() && all.size() == 1 && starts_as_gguf(*folder.open(all.front()))) names = all;
  if (names.empty()) return std::nullopt;
  if (!std::ranges::all_of(names, is_companion)) std::erase_if(names, is_companion);

  WeightFiles files{.container = &kGguf, .shards = parts_of_split(names.front()), .stem = "model"};
  for (const std::string& name : names)
    if (!std::ranges::binary_search(files.shards, name))
      fail("{}: it holds several GGUF models, such as {} and {}; name the file", folder.label(),
           names.front(), name);
  for (const std::string& part : files.shards)
    if (!std::ranges::binary_search(names, part))
      fail("{}: the model is split into {}, and {} is missing", folder.label(),
           count_of(files.shards.size(), "file"), part);
  return files;
}

GgufModel join_gguf_parts(const std::vector<const ShardContents*>& parts) {
  uint64_t tensors = 0;
  for (const ShardContents* part : parts) tensors += part->tensors.size();
  const auto file_of = [&](size_t number) { return parts[number]->shard->file->facts(); };
  for (size_t number = 0; number < parts.size(); ++number)
    with_context(file_of(number).label,
                 [&] { check_part(parts[number]->gguf_keys, number, parts.size(), tensors); });
  GgufModel model{parts.front()->gguf_keys, file_of(0).mode};
  std::erase_if(model.keys, [](const auto& key) { return describes_gguf_file(key.first); });
  with_context(file_of(0).label, [&] { refuse_companion(model); });
  return model;
}

}  // namespace graftfs
