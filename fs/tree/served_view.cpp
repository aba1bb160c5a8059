#include "fs/tree/served_view.h"

#include <algorithm>
#include <climits>

#include "codec/npy.h"
#include "overlay/container/container.h"
#include "overlay/report/listing.h"
#include "overlay/report/plan_report.h"
#include "overlay/source/file_names.h"
#include "preload/protocol.h"

namespace graftfs {
namespace {

// A dtype that numpy lacks, such as F4, is shown as its bytes.
NamedTensor as_numpy_can_hold(const NamedTensor& named) {
  if (npy_dtype(named.tensor.dtype())) return named;
  const DataPtr& data = named.tensor.data();
  return {named.name, Tensor(Dtype::U8, {data->size()}, data)};
}

// A serial number differs from every folder's, is exact in a double, and leaves free the high bits
// that overlayfs takes.
uint64_t serial_for(std::string_view path, const Digest& digest) {
  return leading_bits(Hasher().add(path).add(digest).finish()) >> 12 | kViewInodeBit;
}

}  // namespace

ServedView::ServedView(View view, uint64_t generation, time_t created, Engine& engine,
                       Ledger& ledger, const LinkOf& link_of)
    : view_(std::move(view)),
      generation_(generation),
      created_(created),
      engine_(engine),
      loaders_(ledger, generation) {
  std::shared_ptr<FileReader> previous_shard;
  Hasher hasher;
  for (const ViewFilePtr& file : view_.files) {
    hasher.add(view_.path_of(*file)).add(file->digest);
    blocks_ += ceil_div(file->size, kBlockBytes);
    const auto& served = files_.emplace_back(serve(file, true));
    served->link = link_of(*file);
    if (file->tensors.empty() || served->link) continue;
    if (previous_shard) previous_shard->set_successor(served->reader);
    previous_shard = served->reader;
  }
  digest_ = hasher.finish();
}

std::shared_ptr<ServedFile> ServedView::serve(ViewFilePtr file, bool may_cache) {
  auto served = std::make_shared<ServedFile>();
  std::string label = view_.path_of(*file);
  served->reader =
      FileReader::create({engine_, std::move(file), stats_, std::move(label), may_cache});
  return served;
}

ViewFilePtr ServedView::text_file(std::string path, std::string text) const {
  mode_t mode = 0444;
  for (const ViewFilePtr& file : view_.files) mode &= file->mode;
  return plain_file(std::move(path), inline_data(std::move(text), mode));
}

const std::vector<std::pair<std::string, const NamedTensor*>>& ServedView::tensor_files() {
  std::call_once(tensors_listed_, [&] {
    for (const ViewFilePtr& file : view_.files) {
      for (const PlacedTensor& entry : file->tensors) {
        std::string name = npy_name(entry.name());
        if (name.size() <= NAME_MAX) tensor_files_.emplace_back(std::move(name), entry.named.get());
      }
    }
    std::ranges::sort(tensor_files_);
  });
  return tensor_files_;
}

std::shared_ptr<ServedFile> ServedView::file(uint64_t number) {
  if (number < plan_number()) return files_.at(number - file_number(0));
  if (number == plan_number()) {
    std::call_once(plan_made_,
                   [&] { plan_ = serve(text_file("plan.txt", plan_text(view_)), false); });
    return plan_;
  }
  if (number == table_number()) {
    std::call_once(table_made_,
                   [&] { table_ = serve(text_file("tensors.tsv", tensors_tsv(view_)), false); });
    return table_;
  }
  // Never passed through, so there is no state to keep between opens.
  const auto& [name, tensor] = tensor_files().at(number - tensor_number(0));
  return serve(npy_file(name, as_numpy_can_hold(*tensor)), false);
}

uint64_t ServedView::serial_of(uint64_t number) {
  if (number < plan_number()) {
    const FileReader& reader = *files_.at(number - file_number(0))->reader;
    return serial_for(reader.label(), reader.file().digest);
  }
  if (number <= table_number())
    return serial_for(number == plan_number() ? "plan" : "table", digest_);
  return serial_for(tensor_files().at(number - tensor_number(0)).first, digest_);
}

bool ServedView::can_stand_for(const ServedView& other) const {
  const auto same = [](const auto& left, const auto& right) {
    return left->reader->file().is_same_as(right->reader->file()) && left->link == right->link;
  };
  if (is_stale() || !std::ranges::equal(files_, other.files_, same)) return false;
  try {
    for (const auto& file : files_) file->reader->check_sources();
    return true;
  } catch (const Error&) {
    return false;
  }
}

const std::set<const SourceFile*>& ServedView::sources() {
  std::call_once(sources_listed_, [&] {
    for (const auto& file : files_)
      sources_.insert(file->reader->sources().begin(), file->reader->sources().end());
  });
  return sources_;
}

// A source that is replaced serves on from its descriptor, but a link would lead to the new file.
std::set<const SourceFile*> ServedView::stale_sources() {
  std::set<const SourceFile*> stale;
  std::ranges::copy_if(sources(), std::inserter(stale, stale.end()), &SourceFile::is_stale);
  for (const auto& file : files_)
    if (const Backing linked{file->reader->file().whole_source(), nullptr, file->link};
        linked.is_replaced())
      stale.insert(linked.source);
  return stale;
}

bool ServedView::find_staleness() {
  if (!is_stale() && !stale_sources().empty()) found_stale_ = Moment::clock::now();
  return is_stale();
}

bool ServedView::is_partly_stale() {
  const std::set<const SourceFile*> stale = stale_sources();
  std::map<Path, std::set<bool>> by_folder;
  for (const SourceFile* source : sources())
    if (source->local() != nullptr && is_shard_name(source->facts().name))
      by_folder[source->local()->path().parent_path()].insert(stale.contains(source));
  return std::ranges::any_of(by_folder,
                             [](const auto& folder) { return folder.second.size() > 1; });
}

std::optional<Digest> ServedView::write_stamp() {
  std::set<Path> folders;
  for (const SourceFile* source : stale_sources())
    if (source->local() != nullptr && is_shard_name(source->facts().name))
      folders.insert(source->local()->path().parent_path());
  if (std::ranges::any_of(folders, is_being_saved)) return std::nullopt;
  Hasher hasher;
  for (const SourceFile* source : sources()) {
    const std::optional<int64_t> stamp = source->write_stamp();
    if (!stamp) return std::nullopt;
    hasher.add(*stamp);
  }
  return hasher.finish();
}

}  // namespace graftfs
