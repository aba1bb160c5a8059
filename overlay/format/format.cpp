#include "overlay/format/format.h"

#include <algorithm>
#include <unordered_set>

#include "base/parallel.h"
#include "base/text.h"
#include "overlay/dialect/dialect.h"
#include "overlay/format/training.h"
#include "overlay/model/lora/adapter_formats.h"
#include "overlay/source/file_names.h"

namespace graftfs {
namespace {

constexpr unsigned kRemoteHeaderThreads = 8;

std::string_view before_last(std::string_view name, char separator) {
  return name.substr(0, name.rfind(separator));
}

// A quantized weight goes by a name that the index may lack, and its scales may lie in another
// shard, so a wanted tensor brings its whole module.
std::vector<bool> wanted_shards(const WeightFiles& files, const LoadRequest& request) {
  std::unordered_set<std::string_view> modules;
  for (const IndexEntry& entry : files.indexed) {
    const std::string_view module = before_last(entry.tensor, '.');
    const std::string_view last = std::string_view(entry.tensor).substr(module.size());
    if (request.wanted(entry.tensor) ||
        (last.starts_with(".weight_") && request.wanted(std::string(module) + ".weight")) ||
        (last.ends_with("_blocks") && request.wanted(before_last(entry.tensor, '_')))) {
      modules.insert(module);
    }
  }
  std::vector<bool> wanted(files.shards.size());
  for (const IndexEntry& entry : files.indexed)
    if (modules.contains(before_last(entry.tensor, '.'))) wanted[entry.shard] = true;
  return wanted;
}

Checkpoint files_of(const FolderPtr& folder) {
  Checkpoint checkpoint;
  for (const std::string& name : folder->names())
    if (!is_reserved_path(name)) checkpoint.files[name] = {folder, nullptr};
  return checkpoint;
}

[[noreturn]] void refuse_without_weights(const Folder& folder) {
  for (const std::string& name : folder.names())
    if (name.find('/') == std::string::npos && has_weights_extension(name) &&
        !describes_training(name))
      fail(
          "{}: its weights are in {}, but safetensors, GGUF or a PyTorch file is needed; convert "
          "them first",
          folder.label(), name);
  for (const std::string& name : folder.names()) {
    const std::string file = Path(name).filename();
    const bool is_of_save = marks_training_save(file);
    if (file != name && (is_of_save || (has_source_ending(name) && !describes_training(file))))
      fail("{}: no weights at its top; did you mean its subfolder {}?", folder.label(),
           name.substr(0, is_of_save ? name.find('/') : name.rfind('/')));
  }
  fail("{}: no weights found; safetensors, GGUF or PyTorch files are needed", folder.label());
}

// The first format that finds its files in the folder reads the model.
std::pair<const Format*, WeightFiles> detect_format(const ModelSource& source, bool is_adapter,
                                                    Diagnostics& diagnostics) {
  Folder& folder = *source.folder;
  if (is_adapter) {
    const std::string name = find_adapter_file(folder);
    const bool is_safetensors = name.ends_with(kShardEnding);
    return {is_safetensors ? &safetensors_format() : &usual_torch_format(),
            {{name}, Path(name).stem(), is_safetensors}};
  }
  for (const Format* format : {&safetensors_format(), &gguf_format(), &usual_torch_format(),
                               &training_format(), &other_torch_format()}) {
    auto files = format->detect(folder, diagnostics);
    if (!files) continue;
    if (files->stem == kAdapterStem && (source.prefers_save || source.pointer))
      if (auto save = training_format().detect(folder, diagnostics))
        return {&training_format(), std::move(*save)};
    return {format, std::move(*files)};
  }
  refuse_without_weights(folder);
}

}  // namespace

unsigned Reading::threads() const {
  return source.folder->is_remote() ? kRemoteHeaderThreads : threads_;
}

void Reading::parse_headers(const std::function<std::any(const SourceFilePtr&)>& parse) {
  Folder& folder = *source.folder;
  const std::vector<bool> wanted = folder.is_remote() && files.index && request_.wanted
                                       ? wanted_shards(files, request_)
                                       : std::vector(files.shards.size(), true);
  outcomes_.resize(wanted.size());
  found_.reserve(files.indexed.size());
  std::vector<KnownHeaders::value_type*> unread;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!wanted[i]) continue;
    const auto [place, is_new] = known_.try_emplace({source, files.shards[i]});
    outcomes_[i] = &place->second;
    if (is_new) unread.push_back(&*place);
  }
  parallel_for(unread.size(), threads(), [&](size_t i) {
    try {
      unread[i]->second.header = parse(folder.open_weights(unread[i]->first.second));
    } catch (const OutOfDescriptors&) {
      throw;
    } catch (const Error& error) {
      // The error matters only to a view that needs a tensor of this shard.
      unread[i]->second.error = error.what();
    }
  });
  for (const HeaderOutcome* outcome : outcomes_)
    if (!files.index && !outcome->error.empty()) throw Error(outcome->error);
}

void Reading::add(size_t shard, std::string_view name, const Tensor& tensor) {
  if (found_.size() == kMaxTensors)
    fail("{}: more than {}", source.folder->label(), count_of(kMaxTensors, "tensor"));
  found_.push_back({name, &tensor, static_cast<uint32_t>(shard)});
}

void Reading::add(size_t shard, std::shared_ptr<const Shard> whole,
                  const std::vector<Tensor>& tensors) {
  whole_.push_back(std::move(whole));
  for (const Tensor& tensor : tensors) add(shard, tensor.stored_name(), tensor);
}

Tensor Reading::indexed_tensor(const IndexEntry& entry, std::span<const Found> holders) {
  sound_ &= holders.size() == 1;
  const auto chosen = std::ranges::find(holders, entry.shard, &Found::shard);
  if (chosen != holders.end()) return *chosen->tensor;

  sound_ = false;
  const HeaderOutcome* outcome = outcomes_[entry.shard];
  if (outcome != nullptr && !outcome->error.empty())
    return Tensor::absent(fmt::format("{} (needed for tensor '{}')", outcome->error, entry.tensor));
  if (outcome != nullptr && !holders.empty()) return unindexed_tensor(holders);
  return Tensor::absent(fmt::format("{}/{}: the index puts tensor '{}' here, but {}",
                                    source.folder->label(), files.shards[entry.shard], entry.tensor,
                                    outcome != nullptr ? "no header has it" : "it was not read"));
}

Tensor Reading::unindexed_tensor(std::span<const Found> holders) {
  if (holders.size() > 1)
    fail("{}: tensor '{}' is in both {} and {}, and no index says which to use",
         source.folder->label(), holders[0].name, files.shards[holders[0].shard],
         files.shards[holders[1].shard]);
  if (files.index) {
    sound_ = false;
    misfiled_.emplace_back(holders[0].name);
  }
  return *holders[0].tensor;
}

// Walks the index and the headers together, in name order.
Checkpoint Reading::finish(const std::any& header) {
  Checkpoint model = files_of(source.folder);
  std::ranges::stable_sort(found_, {}, &Found::name);
  auto listed = files.indexed.begin();
  for (auto first = found_.begin(); first != found_.end() || listed != files.indexed.end();) {
    const bool is_listed =
        listed != files.indexed.end() && (first == found_.end() || listed->tensor <= first->name);
    const std::string_view name = is_listed ? listed->tensor : first->name;
    const auto last = std::find_if(first, found_.end(), [&](auto& f) { return f.name != name; });
    const std::span<const Found> holders(first, last);
    model.tensors.emplace_hint(
        model.tensors.end(), name,
        is_listed ? indexed_tensor(*listed++, holders) : unindexed_tensor(holders));
    first = last;
  }
  const std::string& label = source.folder->label();
  if (!misfiled_.empty())
    diagnostics.report(code::kStaleIndex,
                       "{}/{} omits or misplaces {} of its shards, such as '{}'; kept", label,
                       *files.index, count_of(misfiled_.size(), "tensor"), misfiled_[0]);

  for (const std::string& shard : files.shards) model.files.erase(shard);
  if (files.index) model.files.erase(*files.index);
  if (!whole_.empty()) model.metadata = whole_.front()->metadata;
  if (is_valid_stem(files.stem)) model.stem = files.stem;
  model.header = header;
  model.stored = std::make_shared<StoredWeights>(StoredWeights{
      source.folder, source.pointer ? label + '#' + *source.pointer : label, std::move(whole_),
      files.index, files.sound && sound_, header, files.save_prefix});
  return model;
}
Checkpoint CheckpointReader::read(const ModelSource& source, const LoadRequest& request,
                                  Diagnostics& diagnostics) {
  if (!remembers_ || request.kind != LoadRequest::Kind::Model || request.wanted)
    return read_anew(source, request, diagnostics);
  if (last_.source != source) {
    last_ = {};
    last_.checkpoint = read_anew(source, request, last_.diagnostics);
    last_.source = source;
  }
  diagnostics.add(last_.diagnostics);
  return last_.checkpoint;
}

Checkpoint CheckpointReader::read_anew(const ModelSource& source, const LoadRequest& request,
                                       Diagnostics& diagnostics) {
  if (request.kind == LoadRequest::Kind::FilesOnly) return files_of(source.folder);
  Folder& folder = *source.folder;
  const bool is_adapter = request.kind == LoadRequest::Kind::Adapter;
  const auto [format, files] = detect_format(source, is_adapter, diagnostics);
  if (source.pointer && !format->has_mappings)
    fail("{}#{}: only PyTorch's files and training checkpoints have mappings to pick from",
         folder.label(), *source.pointer);
  if (files.gap && !request.wanted && folder.names().size() > 1)
    fail("{}/{}: the file is missing", folder.label(), *files.gap);
  Reading reading(source, files, request, headers_, threads_, diagnostics);
  Checkpoint model = format->read(reading);
  if (!is_adapter) model.dialect->after_read(model);
  return model;
}

bool is_one_file(const Folder& folder) {
  return folder.names().size() == 1 && Path(folder.label()).filename() == folder.names().front();
}

std::string bytes_at(const SourceFile& file, ByteRange range) {
  std::string bytes(range.length, '\0');
  file.read(range.offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::string first_bytes(const SourceFile& file, uint64_t count) {
  return bytes_at(file, {0, std::min(file.facts().size, count)});
}

void report_unread_mapping(std::string_view source, std::string_view pointer,
                           Diagnostics& diagnostics) {
  diagnostics.report(
      code::kUnreadMapping,
      "{0}: the tensors in #{1} are left out; to choose a mapping, write {0}#{1} or {0}#/", source,
      pointer);
}

}  // namespace graftfs
