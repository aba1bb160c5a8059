
#include <algorithm>

#include "base/bytes.h"
#include "base/error.h"
#include "base/text.h"
#include "codec/gguf.h"
#include "overlay/dialect/dialect.h"
#include "overlay/dialect/gguf/gguf_model.h"
#include "overlay/format/format.h"
#include "overlay/model/checkpoint.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

bool is_companion(const std::string& name) {
  return contains_any(lower_case(name), {"mmproj", "imatrix"});
}

void refuse_companion(const GgufModel& model) {
  const Json type = gguf_scalar(model.keys, "general.type");
  if (type == "imatrix")
    fail("this is an imatrix and not a model; give it to `quantize` as its `imatrix` (--imatrix)");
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

std::optional<WeightFiles> detect_gguf(Folder& folder, Diagnostics& /*diagnostics*/) {
  const std::vector<std::string>& all = folder.names();
  std::vector<std::string> names = top_level_files(folder, kGgufEnding);
  // Ollama keeps models under their hashes, without an ending.
  if (names.empty() && all.size() == 1 &&
      first_bytes(*folder.open(all.front()), kGgufMagic.size()) == kGgufMagic)
    names = all;
  if (names.empty()) return std::nullopt;
  if (!std::ranges::all_of(names, is_companion)) std::erase_if(names, is_companion);

  WeightFiles files{parts_of_split(names.front())};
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

struct GgufPart {
  std::shared_ptr<const Shard> shard;
  std::vector<Tensor> tensors;
  GgufKeys keys;
};

GgufPart parse_part(const ModelSource& /*source*/, const SourceFilePtr& file) {
  GgufHeader header = with_context(file->facts().label, [&] {
    return parse_gguf(file->facts().size,
                      [&](uint64_t offset, Bytes out) { file->read(offset, out); });
  });
  const auto shard = std::make_shared<Shard>(Shard{file, {}, header.entries.size()});
  return {shard, Tensor::stored(shard, header.entries, header.data_start), std::move(header.keys)};
}

Checkpoint read_gguf(Reading& reading) {
  const auto parts = reading.headers(parse_part);
  uint64_t tensors = 0;
  for (size_t number = 0; number < parts.size(); ++number) {
    tensors += parts[number]->tensors.size();
    reading.add(number, parts[number]->shard, parts[number]->tensors);
  }
  const SourceFile::Facts& first = parts.front()->shard->file->facts();
  GgufModel gguf{parts.front()->keys, first.mode};
  std::erase_if(gguf.keys, [](const auto& key) { return describes_gguf_file(key.first); });
  Checkpoint model = reading.finish(gguf);
  for (size_t number = 0; number < parts.size(); ++number)
    with_context(parts[number]->shard->file->facts().label,
                 [&] { check_part(parts[number]->keys, number, parts.size(), tensors); });
  with_context(first.label, [&] { refuse_companion(gguf); });
  model.dialect = &llama_cpp_dialect();
  // Other GGUF files, such as an mmproj, stay so that they are reported as hidden.
  std::erase_if(model.files, [](const auto& file) { return !file.first.ends_with(kGgufEnding); });
  return model;
}

}  // namespace

const Format& gguf_format() {
  static const Format format{detect_gguf, read_gguf};
  return format;
}

}  // namespace graftfs
