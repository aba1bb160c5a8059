#include "overlay/container/view_file.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/error.h"
#include "codec/arithmetic.h"
#include "codec/npy.h"

namespace graftfs {
namespace {

// Makes any data the output of a job, so that it can be cut into chunks.
DataPtr as_job_output(const DataPtr& data) {
  if (dynamic_cast<const JobData*>(data.get()) != nullptr) return data;
  const auto copy = [](const Pass& pass) {
    std::ranges::copy(pass.in[0], pass.out[0].begin());
    return true;
  };
  return make_job({"gather", "1", data->size(), {{data, 1}}, {{data->size(), 1}}, copy}).front();
}

DataPtr widened_to_f32(const Tensor& tensor) {
  const auto kernel = [dtype = tensor.dtype()](const Pass& pass) {
    std::vector<float> values(pass.count);
    widen(dtype, pass.in[0], values);
    std::ranges::copy(std::as_bytes(std::span(values)), pass.out[0].begin());
    return true;
  };
  const uint64_t count = element_count(tensor.shape());
  return make_job({"widen",
                   fmt::format("1 {}", dtype_name(tensor.dtype())),
                   count,
                   {{tensor.data(), dtype_width(tensor.dtype())}},
                   {{count * sizeof(float), sizeof(float)}},
                   kernel})
      .front();
}

void append_extent(ViewFile& file, Extent extent) {
  if (extent.data->size() == 0) return;
  extent.offset = file.size;
  file.size += extent.data->size();
  if (file.size > kMaxBytes) fail("{} would be over the limit of 1 PiB", file.path);
  file.mode &= extent.data->traits().mode;
  file.extents.push_back(std::move(extent));
}

ViewFilePtr sealed(ViewFile file) {
  Hasher hasher;
  hasher.add("file");
  for (const Extent& extent : file.extents) hasher.add(extent.data->traits().digest);
  file.digest = hasher.finish();
  return std::make_shared<ViewFile>(std::move(file));
}

// Calls `visit(extent, offset in the file, length)` for each part of a range.
void each_extent(const ViewFile& file, uint64_t offset, uint64_t length, const auto& visit) {
  const uint64_t end = offset + length;
  for (size_t index = file.extent_at(offset); offset < end; ++index) {
    const Extent& extent = file.extents.at(index);
    const uint64_t count = std::min(end, extent.offset + extent.data->size()) - offset;
    visit(extent, offset, count);
    offset += count;
  }
}

}  // namespace

const SourceFile* ViewFile::whole_source() const {
  const auto span = extents.size() == 1 ? extents[0].data->as_span() : std::nullopt;
  return span && span->length == span->file->facts().size ? span->file : nullptr;
}

std::optional<SourceSpan> ViewFile::as_span(uint64_t offset, uint64_t length) const {
  const size_t first = extent_at(offset), last = extent_at(offset + length - 1);
  const auto start = extents[first].data->as_span();
  if (!start) return std::nullopt;
  const uint64_t shift = start->offset - extents[first].offset;
  for (size_t index = first + 1; index <= last; ++index) {
    const auto span = extents[index].data->as_span();
    if (!span || span->file != start->file || span->offset - extents[index].offset != shift)
      return std::nullopt;
  }
  return SourceSpan{start->file, offset + shift, length};
}

std::optional<Path> ViewFile::link_target() const {
  const SourceFile* source = tensors.empty() ? nullptr : whole_source();
  if (source == nullptr || source->local() == nullptr || source->is_download()) return std::nullopt;
  return std::filesystem::canonical(source->local()->path());
}

size_t ViewFile::extent_at(uint64_t offset) const {
  return std::ranges::upper_bound(extents, offset, {}, &Extent::offset) - extents.begin() - 1;
}

std::string_view ViewFile::tensor_at(uint64_t offset) const {
  uint64_t end = data_start;
  for (const NamedTensor& entry : tensors) {
    end += entry.tensor.data()->size();
    if (offset >= data_start && offset < end) return entry.name;
  }
  return {};
}

void ViewFile::read(uint64_t offset, Bytes out) const {
  each_extent(*this, offset, out.size(), [&](const Extent& extent, uint64_t from, uint64_t count) {
    extent.data->read(from - extent.offset, out.subspan(from - offset, count));
  });
}

void ViewFile::collect(uint64_t offset, uint64_t length, Needs& needs) const {
  each_extent(*this, offset, length, [&](const Extent& extent, uint64_t from, uint64_t count) {
    extent.data->collect(from - extent.offset, count, needs);
  });
}

Needs ViewFile::needs() const {
  Needs all;
  for (const Extent& extent : extents) collect_all(*extent.data, all);
  return all;
}

std::vector<const SourceFile*> ViewFile::sources() const {
  std::set<const SourceFile*> distinct;
  for (const SourceSpan& span : needs().spans) distinct.insert(span.file);
  return {distinct.begin(), distinct.end()};
}

ViewFilePtr plain_file(std::string path, DataPtr content) {
  ViewFile file{.path = std::move(path), .mode = content->traits().mode};
  append_extent(file, {.data = std::move(content)});
  return sealed(std::move(file));
}

ViewFilePtr whole_shard_file(std::string path, const Shard& shard,
                             std::vector<NamedTensor> tensors) {
  ViewFile file{.path = std::move(path), .tensors = std::move(tensors)};
  append_extent(file, {.data = whole_file_data(shard.file)});
  file.data_start = file.size;
  for (const NamedTensor& entry : file.tensors) file.data_start -= entry.tensor.data()->size();
  return sealed(std::move(file));
}

ViewFilePtr tensor_file(std::string path, std::string header, std::vector<NamedTensor> tensors) {
  ViewFile file{
      .path = std::move(path), .tensors = std::move(tensors), .data_start = header.size()};
  file.extents.reserve(file.tensors.size() + 1);
  append_extent(file, {.data = inline_data(std::move(header))});
  const bool computed = std::ranges::any_of(file.tensors, [](const NamedTensor& entry) {
    return entry.tensor.data()->traits().computed && entry.tensor.data()->size() > 0;
  });
  std::unordered_map<const Job*, uint32_t> task_of_job;
  for (const NamedTensor& entry : file.tensors) {
    Extent extent{.data = entry.tensor.data()};
    if (computed && extent.data->size() > 0) {
      extent.data = as_job_output(extent.data);
      const auto& output = static_cast<const JobData&>(*extent.data);
      const auto [place, is_new] = task_of_job.try_emplace(output.job().get(), file.tasks.size());
      if (is_new) file.tasks.push_back({output.job(), {}});
      extent.task = place->second;
      extent.output = output.output();
      file.tasks[extent.task].extents.push_back(file.extents.size());
    }
    append_extent(file, std::move(extent));
  }
  return sealed(std::move(file));
}

ViewFilePtr npy_file(std::string path, const NamedTensor& named) {
  const Tensor& tensor = named.tensor;
  const std::optional<Dtype> dtype = npy_dtype(tensor.dtype());
  if (!dtype) fail("tensor '{}': .npy has no dtype for {}", named.name, dtype_name(tensor.dtype()));
  const Tensor shown =
      dtype == tensor.dtype() ? tensor : Tensor(*dtype, tensor.shape(), widened_to_f32(tensor));
  return tensor_file(std::move(path), npy_header(*dtype, tensor.shape()), {{named.name, shown}});
}

}  // namespace graftfs
