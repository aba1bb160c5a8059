#include "overlay/container/view_file.h"

#include <algorithm>
#include <unordered_map>

#include "base/error.h"

namespace graftfs {
namespace {

// Makes any data the output of a job, so that it can be cut into chunks.
DataPtr as_job_output(DataPtr data) {
  if (as_job_data(*data) != nullptr) return data;
  const auto copy = [](const Pass& pass) {
    std::ranges::copy(pass.in[0], pass.out[0].begin());
    return true;
  };
  return make_job({"gather", "1", data->size(), {{data, 1}}, {{data->size(), 1}}, copy}).front();
}

void append_extent(ViewFile& file, Extent extent) {
  if (extent.data->size() == 0) return;
  extent.offset = file.size;
  file.size += extent.data->size();
  if (file.size > kMaxBytes) fail("{} would be over the limit of 1 PiB", file.path);
  file.mode &= extent.data->traits().mode;
  file.extents.push_back(std::move(extent));
}

// Joins tensors that are adjacent both here and in their source into one extent.
std::vector<Extent> joined_copies(const ViewFile& file) {
  std::vector<Extent> joined;
  auto next = file.extents.begin();
  for (const SourceRun& run : file.source_runs({0, file.size})) {
    while (next->offset < run.offset) joined.push_back(*next++);
    Extent& extent = joined.emplace_back(*next);
    if (extent.data->size() < run.span.length)
      extent.data = source_data({extent.data, run.span.file}, run.span.offset, run.span.length);
    while (next != file.extents.end() && next->offset < extent.end()) ++next;
  }
  joined.insert(joined.end(), next, file.extents.end());
  return joined;
}

ViewFilePtr sealed(ViewFile file) {
  Hasher hasher;
  hasher.add("file");
  for (const Extent& extent : file.extents) hasher.add(extent.data->traits().digest);
  file.digest = hasher.finish();
  if (!file.computed()) file.extents = joined_copies(file);
  file.jobs.shrink_to_fit();
  return std::make_shared<ViewFile>(std::move(file));
}

// Calls `visit(extent, part)` for each part of a range.
void each_extent(const ViewFile& file, ByteRange range, const auto& visit) {
  for (size_t index = file.extent_at(range.offset); range.length > 0; ++index) {
    const Extent& extent = file.extents.at(index);
    const ByteRange part{range.offset, std::min(range.length, extent.end() - range.offset)};
    visit(extent, part);
    range = {end_of(part), range.length - part.length};
  }
}

void pad_to(ViewFile& file, uint64_t offset) {
  if (offset < file.size) fail("{}: its tensors would overlap", file.path);
  if (offset > file.size) append_extent(file, {.data = zero_data(offset - file.size)});
}

}  // namespace

const SourceFile* ViewFile::whole_source() const {
  const auto span = extents.size() == 1 ? extents[0].data->as_span() : std::nullopt;
  return span && span->length == span->file->facts().size ? span->file : nullptr;
}

std::optional<Path> ViewFile::link_target() const {
  const SourceFile* source = tensors.empty() ? nullptr : whole_source();
  if (source == nullptr || source->local() == nullptr || source->is_download()) return std::nullopt;
  return std::filesystem::canonical(source->local()->path());
}

size_t ViewFile::extent_at(uint64_t offset) const {
  return std::ranges::upper_bound(extents, offset, {}, &Extent::offset) - extents.begin() - 1;
}

const PlacedTensor* ViewFile::tensor_at(uint64_t offset) const {
  const auto found = std::ranges::upper_bound(tensors, offset, {}, &PlacedTensor::end);
  return found != tensors.end() && found->offset <= offset ? &*found : nullptr;
}

Ranges ViewFile::copied_ranges(ByteRange range) const {
  Ranges parts;
  each_extent(*this, range, [&](const Extent& extent, ByteRange part) {
    if (!extent.is_computed()) parts.push_back(part);
  });
  return merged(std::move(parts));
}

std::vector<SourceRun> ViewFile::source_runs(ByteRange range) const {
  std::vector<SourceRun> runs;
  each_extent(*this, range, [&](const Extent& extent, ByteRange part) {
    const auto whole = extent.data->as_span();
    if (!whole) return;
    const uint64_t from = whole->offset + part.offset - extent.offset;
    if (runs.empty() || runs.back().span.file != whole->file ||
        runs.back().offset + runs.back().span.length != part.offset ||
        runs.back().span.offset + runs.back().span.length != from) {
      runs.push_back({part.offset, {whole->file, from, 0}});
    }
    runs.back().span.length += part.length;
  });
  return runs;
}

void ViewFile::read(uint64_t offset, Bytes out) const {
  each_extent(*this, {offset, out.size()}, [&](const Extent& extent, ByteRange part) {
    extent.data->read(part.offset - extent.offset, out.subspan(part.offset - offset, part.length));
  });
}

std::vector<SourceSpan> ViewFile::copied_spans(ByteRange range) const {
  Needs needs;
  each_extent(*this, range, [&](const Extent& extent, ByteRange part) {
    if (!extent.is_computed())
      extent.data->collect(part.offset - extent.offset, part.length, needs);
  });
  return std::move(needs.spans);
}

Needs ViewFile::needs() const {
  Needs all;
  for (const Extent& extent : extents) extent.data->collect(0, extent.data->size(), all);
  add_inputs_of_reductions(all);
  return all;
}

ViewFilePtr plain_file(std::string path, DataPtr content) {
  ViewFile file{.path = std::move(path), .mode = content->traits().mode};
  append_extent(file, {.data = std::move(content)});
  return sealed(std::move(file));
}

ViewFilePtr whole_shard_file(std::string path, const Shard& shard, PlacedTensors tensors) {
  ViewFile file{.path = std::move(path), .tensors = std::move(tensors)};
  append_extent(file, {.data = whole_file_data(shard.file)});
  file.data_start = file.tensors.empty() ? file.size : file.tensors.front().offset;
  return sealed(std::move(file));
}

FileContents packed_contents(std::string header, NamedTensor tensor) {
  const PlacedTensor placed{std::make_shared<NamedTensor>(std::move(tensor)), header.size()};
  return {inline_data(std::move(header)), PlacedTensors({placed})};
}

ViewFilePtr tensor_file(std::string path, FileContents contents) {
  ViewFile file{.path = std::move(path),
                .tensors = std::move(contents.tensors),
                .data_start = contents.header->size()};
  file.extents.reserve(file.tensors.size() + 1);
  append_extent(file, {.data = std::move(contents.header)});
  const bool has_jobs = std::ranges::any_of(file.tensors, [](const PlacedTensor& entry) {
    return entry.tensor().data_ref().traits().computed && entry.end() > entry.offset;
  });
  std::unordered_map<const Job*, uint32_t> numbers(has_jobs ? file.tensors.size() : 0);
  for (const PlacedTensor& entry : file.tensors) {
    pad_to(file, entry.offset);
    Extent extent{.data = entry.tensor().data()};
    if (has_jobs && extent.data->size() > 0 &&
        (contents.caches_copies || extent.data->traits().computed)) {
      extent.data = as_job_output(std::move(extent.data));
      const auto& output = static_cast<const JobData&>(*extent.data);
      const auto [number, is_new] = numbers.try_emplace(&output.job(), file.jobs.size());
      if (is_new)
        file.jobs.emplace_back(FileJob{&output.job(), {}})
            .extents.reserve(output.job().outputs().size());
      extent.job = number->second;
      extent.output = output.output();
      file.jobs[extent.job].extents.push_back(file.extents.size());
    } else if (has_jobs) {
      file.copied_bytes += extent.data->size();
    }
    append_extent(file, std::move(extent));
  }
  pad_to(file, std::max(file.size, contents.least_size));
  return sealed(std::move(file));
}

}  // namespace graftfs
