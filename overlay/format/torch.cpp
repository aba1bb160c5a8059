// PyTorch's zip files are only read. A view shows their tensors as safetensors.

#include <re2/re2.h>

#include <algorithm>

#include "base/parallel.h"
#include "base/text.h"
#include "codec/state_dict.h"
#include "codec/zip.h"
#include "overlay/format/format.h"
#include "overlay/format/ranks.h"
#include "overlay/model/checkpoint.h"
#include "overlay/source/file_names.h"
#include "overlay/tensor/strided_view.h"

namespace graftfs {
namespace {

std::string python_string(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

// `folder` is a Python expression.
std::string deepspeed_refusal(std::string_view folder) {
  return fmt::format(
      "a distributed checkpoint of DeepSpeed; convert it with `import torch; from "
      "deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as load; "
      "torch.save(load({}), \"converted.pt\")`",
      folder);
}

bool has_name_like(const Folder& folder, const RE2& form) {
  return std::ranges::any_of(folder.names(),
                             [&](const std::string& name) { return RE2::FullMatch(name, form); });
}

void refuse_distributed(const Folder& folder) {
  static const RE2 dcp(R"(([^/]*/)?[^/]*\.distcp)");
  static const RE2 deepspeed(R"(([^/]*/)?[^/]*zero_pp_rank_\d+_mp_rank_\d+_\w+_states\.pt)");
  const std::string& label = folder.label();
  for (const std::string& name : folder.names()) {
    if (!RE2::FullMatch(name, dcp)) continue;
    const bool is_file = label.ends_with(name);
    fail(
        "{}: a distributed checkpoint; convert it with `from "
        "torch.distributed.checkpoint.format_utils import dcp_to_torch_save; "
        "dcp_to_torch_save({}, \"converted.pt\")`",
        label,
        python_string(((is_file ? Path(label) : Path(label) / name).parent_path() / ".")
                          .lexically_normal()
                          .native()));
  }
  if (has_name_like(folder, deepspeed))
    fail("{}: {}", label,
         deepspeed_refusal(std::ranges::binary_search(folder.names(), "latest")
                               ? python_string(label)
                               : "CHECKPOINT_FOLDER"));
  refuse_rank_files(folder);
}

std::string damage_of(std::string_view member) {
  return fmt::format("damaged: '{:.200}' does not match its CRC-32; download or save it again",
                     member);
}

struct TorchFile {
  std::vector<NamedTensor> tensors;
  Diagnostics diagnostics;
};

class TorchReader {
 public:
  TorchReader(const ModelSource& source, std::shared_ptr<const SourceFile> file)
      : folder_(*source.folder), file_(std::move(file)), zip_(open_zip()) {
    root_ = zip_.first_name().substr(0, zip_.first_name().find('/') + 1);
    if (find("data.pkl") == nullptr) fail("a zip file, but not one of PyTorch; unpack it first");
    if (find("constants.pkl") != nullptr)
      refuse_until_converted("a TorchScript archive", "torch.jit.load", ".state_dict()");
    if (find("byteorder") != nullptr && content_of("byteorder") != "little")
      refuse_until_converted("it was saved on a big-endian machine");
  }

  TorchFile read(std::optional<std::string_view> pointer) {
    const std::string bytes = content_of("data.pkl");
    const Pickle pickle(bytes);
    const StateDict found = find_state_dict(pickle.root(), pointer);
    if (found.is_partitioned) fail("{}", deepspeed_refusal("CHECKPOINT_FOLDER"));
    locate_storages(found);
    TorchFile contents;
    for (const auto& entry : found.tensors) {
      check_tensor_name(entry.first);
      contents.tensors.push_back(
          {entry.first, with_context(fmt::format("tensor '{}'", entry.first),
                                     [&] { return make_tensor(entry.first, entry.second); })});
    }
    if (found.left_out)
      contents.diagnostics.report(
          code::kUnreadMapping,
          "{0}: the tensors in #{1} are left out; to choose a mapping, write {0}#{1} or {0}#/",
          file_->facts().label, *found.left_out);
    return contents;
  }

 private:
  struct Storage {
    const ZipArchive::Member* member;
    uint64_t offset = 0;
  };

  [[noreturn]] void refuse_until_converted(std::string_view cause,
                                           std::string_view load = "torch.load",
                                           std::string_view then = "") const {
    const SourceFile::Facts& facts = file_->facts();
    fail(
        "{}; convert it with `import torch; torch.save({}({}, map_location=\"cpu\"){}, {})`, and "
        "use the result in its place",
        cause, load, python_string(folder_.is_remote() ? facts.name : facts.label), then,
        python_string("converted-" + Path(facts.name).filename().native()));
  }

  ZipArchive open_zip() const {
    constexpr size_t kTarMagicAt = 257;
    const std::string start = first_bytes(*file_, kTarMagicAt + 5);
    if (start.starts_with(kZipMagic))
      return {file_->facts().size, [this](uint64_t at, Bytes out) { file_->read(at, out); }};
    // The legacy format starts with a pickle of this magic number.
    if (contains(start.substr(0, 32), "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") ||
        start.ends_with("ustar"))
      refuse_until_converted("it is in PyTorch's legacy format");
    if (start.size() > sizeof(uint64_t) && start[sizeof(uint64_t)] == '{')
      fail("this is a safetensors file, whose name should end in .safetensors");
    fail("this is {}",
         impostor(start).value_or(start.empty() ? "empty" : "not a file of torch.save"));
  }

  const ZipArchive::Member* find(std::string_view name) const {
    const auto found = zip_.members().find(root_ + std::string(name));
    if (found == zip_.members().end()) return nullptr;
    if (!found->second.is_stored) refuse_until_converted("it is compressed");
    return &found->second;
  }

  std::string content_of(std::string_view name) const {
    const ZipArchive::Member& member = *find(name);
    if (member.size > kMaxPickleBytes)
      fail("its {} is over the limit of {} bytes", name, kMaxPickleBytes);
    if (!zip_.is_sound(member)) fail("{}", damage_of(root_ + std::string(name)));
    return zip_.read(zip_.data_offset(member), member.size);
  }

  void locate_storages(const StateDict& found) {
    std::vector<Storage*> unknown;
    for (const auto& [name, tensor] : found.tensors) {
      if (!tensor.problem.empty() || storages_.contains(tensor.storage)) continue;
      const ZipArchive::Member* member = find(fmt::format("data/{}", tensor.storage));
      if (member == nullptr) fail("the storage of tensor '{:.200}' is missing", name);
      unknown.push_back(&(storages_[tensor.storage] = {member}));
    }
    constexpr unsigned kRemoteThreads = 8;
    parallel_for(unknown.size(), folder_.is_remote() ? kRemoteThreads : 1,
                 [&](size_t i) { unknown[i]->offset = zip_.data_offset(*unknown[i]->member); });
  }

  Tensor make_tensor(const std::string& name, const TorchTensor& tensor) const {
    if (!tensor.problem.empty())
      return Tensor::absent(
          fmt::format("{}: tensor '{}' {}", file_->facts().label, name, tensor.problem));
    const Storage& storage = storages_.at(tensor.storage);
    const uint64_t end = tensor.reach();
    if (end > storage.member->size)
      fail("it needs {} bytes of a storage that has {}", end, storage.member->size);
    const uint64_t start = end == 0 ? 0 : tensor.offset * dtype_width(tensor.dtype);
    const bool is_paired = tensor.dtype == Dtype::F4;
    Tensor view = strided_view(is_paired ? Dtype::U8 : tensor.dtype, tensor.shape, tensor.strides,
                               source_data(file_, storage.offset + start, end - start, name));
    if (!is_paired) return view;
    Shape shape = tensor.shape.empty() ? Shape{1} : tensor.shape;
    shape.back() *= 2;
    return {Dtype::F4, std::move(shape), view.data()};
  }

  const Folder& folder_;
  std::shared_ptr<const SourceFile> file_;
  ZipArchive zip_;
  std::string root_;
  std::map<std::string_view, Storage> storages_;
};

TorchFile parse_torch_file(const ModelSource& source, const SourceFilePtr& file) {
  return with_context(file->facts().label,
                      [&] { return TorchReader(source, file).read(source.pointer); });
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

// Throws for a distributed checkpoint, and if several files could be the model.
std::optional<WeightFiles> detect_torch(Folder& folder, Diagnostics& /*diagnostics*/) {
  constexpr std::pair<std::string_view, std::string_view> kStems[] = {
      {"pytorch_model", "model"},
      {"diffusion_pytorch_model", "diffusion_pytorch_model"},
      {kAdapterStem, kAdapterStem}};
  const auto has = [&](const std::string& name) {
    return std::ranges::binary_search(folder.names(), name);
  };
  WeightFiles files{.sound = false};
  const auto completed = [&](std::string_view stem) {
    complete_shards(folder, files);
    files.stem = stem;
    return files;
  };
  for (const auto& [theirs, ours] : kStems) {
    const std::string single = fmt::format("{}.bin", theirs), index = single + ".index.json";
    // transformers too takes the single file first.
    if (has(single))
      files.shards = {single};
    else if (has(index))
      files.index = index;
    else
      continue;
    return completed(ours);
  }
  refuse_distributed(folder);
  files.shards = top_level_files(folder, "");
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
  return completed("model");
}

}  // namespace

std::optional<std::string> find_zip_damage(const SourceUse& use, unsigned threads) {
  const SourceFile& file = *use.file;
  // A file that a view only passes on, such as an optimizer's, is not read as a zip.
  if (!has_torch_ending(file.facts().name) || total_length(use.ranges) == file.facts().size ||
      first_bytes(file, kZipMagic.size()) != kZipMagic)
    return std::nullopt;
  const ZipArchive zip(file.facts().size, [&](uint64_t at, Bytes out) { file.read(at, out); });
  std::map<uint64_t, std::string_view> by_offset;
  for (const auto& [name, member] : zip.members()) by_offset[member.header_offset] = name;
  std::vector<std::string_view> used;
  for (const ByteRange& range : use.ranges)
    if (const auto next = by_offset.upper_bound(range.offset); next != by_offset.begin())
      if (const auto name = std::prev(next)->second; used.empty() || used.back() != name)
        used.push_back(name);
  std::vector<uint8_t> is_damaged(used.size());
  parallel_for(used.size(), threads, [&](size_t i) {
    is_damaged[i] = zip.is_sound(zip.members().find(used[i])->second) ? 0 : 1;
  });
  const auto first = std::ranges::find(is_damaged, 1);
  if (first == is_damaged.end()) return std::nullopt;
  return damage_of(used[first - is_damaged.begin()]);
}

const Format& torch_format() {
  static const Format format{detect_torch, read_torch, {"adapter_model.bin"}};
  return format;
}

}  // namespace graftfs
