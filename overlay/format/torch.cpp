// PyTorch's zip files are only read. A view shows their tensors as safetensors.

#include <re2/re2.h>

#include <algorithm>

#include "base/text.h"
#include "codec/state_dict.h"
#include "overlay/format/format.h"
#include "overlay/format/megatron.h"
#include "overlay/format/ranks.h"
#include "overlay/format/torch_archive.h"
#include "overlay/format/training.h"
#include "overlay/model/checkpoint.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

// One file of a training checkpoint has only a part of each tensor.
[[noreturn]] void refuse_part_of_save() {
  fail("one file of a distributed checkpoint; name its folder");
}

struct TorchFile {
  std::vector<NamedTensor> tensors;
  Diagnostics diagnostics;
};

TorchFile read_state_dict(const ModelSource& source, const SourceFilePtr& file) {
  TorchArchive archive(file, source.folder->is_remote());
  const StateDict found = find_state_dict(archive.root(), source.pointer);
  if (found.is_partitioned) refuse_part_of_save();
  std::vector<const TorchTensor*> all;
  for (const auto& entry : found.tensors) all.push_back(&entry.second);
  archive.locate(all);
  TorchFile contents;
  for (const auto& entry : found.tensors) {
    check_tensor_name(entry.first);
    contents.tensors.push_back(
        {entry.first, with_context(fmt::format("tensor '{}'", entry.first),
                                   [&] { return archive.tensor(entry.first, entry.second); })});
  }
  if (found.left_out)
    report_unread_mapping(file->facts().label, *found.left_out, contents.diagnostics);
  return contents;
}

TorchFile parse_torch_file(const ModelSource& source, const SourceFilePtr& file) {
  return with_context(file->facts().label, [&] { return read_state_dict(source, file); });
}

Checkpoint read_torch(Reading& reading) {
  const auto files = reading.headers(parse_torch_file);
  for (size_t i = 0; i < files.size(); ++i) {
    if (files[i] == nullptr) continue;
    for (const auto& [name, tensor] : files[i]->tensors) reading.add(i, name, tensor);
    reading.diagnostics.add(files[i]->diagnostics);
  }
  return reading.finish();
}

WeightFiles completed(Folder& folder, WeightFiles files, std::string_view stem) {
  complete_shards(folder, files);
  files.stem = stem;
  return files;
}

// Finds the files that transformers and Diffusers would load.
std::optional<WeightFiles> detect_usual_torch(Folder& folder, Diagnostics& /*diagnostics*/) {
  constexpr std::pair<std::string_view, std::string_view> kStems[] = {
      {"pytorch_model", "model"},
      {"diffusion_pytorch_model", "diffusion_pytorch_model"},
      {kAdapterStem, kAdapterStem}};
  const auto has = [&](const std::string& name) {
    return std::ranges::binary_search(folder.names(), name);
  };
  WeightFiles files{.sound = false};
  for (const auto& [theirs, ours] : kStems) {
    const std::string single = fmt::format("{}.bin", theirs), index = single + ".index.json";
    // transformers too takes the single file first.
    if (has(single))
      files.shards = {single};
    else if (has(index))
      files.index = index;
    else
      continue;
    return completed(folder, std::move(files), ours);
  }
  return std::nullopt;
}

// Throws for the files of ranks, and if several files could be the model.
std::optional<WeightFiles> detect_other_torch(Folder& folder, Diagnostics& /*diagnostics*/) {
  if (is_one_file(folder) && !has_source_ending(folder.label()) &&
      (marks_training_save(folder.names().front()) || folder.label().ends_with(".metadata")))
    with_context(folder.label(), refuse_part_of_save);
  refuse_older_megatron_save(folder);
  refuse_rank_files(folder);
  WeightFiles files{.shards = top_level_files(folder, ""), .sound = false};
  std::erase_if(files.shards, [&](const std::string& name) {
    return !has_torch_ending(name) || (describes_training(name) && folder.names().size() > 1);
  });
  if (files.shards.empty()) return std::nullopt;
  // Several files are one model only if they are numbered shards without their index.
  static const RE2 numbered(R"(pytorch_model-\d+-of-\d+\.bin)");
  if (files.shards.size() > 1 &&
      !std::ranges::all_of(files.shards, [](auto& name) { return RE2::FullMatch(name, numbered); }))
    fail("{0}: both {1} and {2} could be the model; name one, as in {0}/{1}", folder.label(),
         files.shards[0], files.shards[1]);
  return completed(folder, std::move(files), "model");
}

}  // namespace

const Format& usual_torch_format() {
  static const Format format{detect_usual_torch, read_torch, true};
  return format;
}

const Format& other_torch_format() {
  static const Format format{detect_other_torch, read_torch, true};
  return format;
}

}  // namespace graftfs
