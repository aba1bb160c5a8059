#include "overlay/dialect/imatrix_file.h"

#include <algorithm>

#include "base/lru.h"
#include "base/text.h"
#include "overlay/tensor/arithmetic.h"
#include "overlay/tensor/job.h"

namespace graftfs {
namespace {

SourceFilePtr open_imatrix(const Node& source, StepContext& context) {
  const Checkpoint holder = context.load(source, {.kind = LoadRequest::Kind::FilesOnly});
  if (!holder.tensors.empty())
    source.refuse("`imatrix` takes a file of importances, and this source is a model");
  if (holder.files.empty()) source.refuse("the source of `imatrix` has no files");
  std::vector<std::string> names;
  for (const auto& [name, file] : holder.files)
    if (file.folder && (holder.files.size() == 1 || contains(lower_case(name), "imatrix")))
      names.push_back(name);
  if (names.size() == 1) return holder.files.at(names[0]).folder->open_weights(names[0]);
  const FolderPtr& folder = holder.files.begin()->second.folder;
  const std::string label = folder ? folder->label() : "the source of `imatrix`";
  if (!names.empty())
    fail("{} has several files of an imatrix, such as {} and {}; name the file", label, names[0],
         names[1]);
  fail("{} {}; name the file of an imatrix, which llama-imatrix makes from a model and a text",
       label,
       holder.files.contains(kConfigFile) ? "is a model, and not an imatrix"
                                          : "has no file with \"imatrix\" in its name");
}

// The views of a ladder share one header.
std::shared_ptr<const ImatrixHeader> imatrix_header_of(const SourceFile& file) {
  static Lru<Digest, ImatrixHeader> known(4 * kMiB);
  const SourceFile::Facts& facts = file.facts();
  if (auto header = known.find(facts.identity)) return header;
  auto header = std::make_shared<const ImatrixHeader>(with_context(facts.label, [&] {
    return parse_imatrix(facts.size, [&](uint64_t offset, Bytes out) { file.read(offset, out); });
  }));
  known.insert(facts.identity, header, header->entries.size() * sizeof(ImatrixHeader::Entry));
  return header;
}

DataPtr float_as_data(float value) {
  return inline_data(std::string(text_of(std::as_bytes(std::span(&value, 1)))));
}

void append_run(std::vector<Segment>& runs, const DataPtr& data, uint64_t start, uint64_t length) {
  if (!runs.empty() && runs.back().data == data && runs.back().start + runs.back().length == start)
    runs.back().length += length;
  else
    runs.push_back({data, start, length, 0});
}

}  // namespace

ImatrixFile::ImatrixFile(const Node& source, StepContext& context)
    : file_(open_imatrix(source, context)), header_(imatrix_header_of(*file_)) {
  for (const ImatrixHeader::Entry& entry : header_->entries) {
    const HeaderEntry& sums = entry.sums;
    const DataPtr data = source_data(file_, sums.begin, sums.end - sums.begin, sums.name);
    sums_.emplace(sums.name, cast_tensor({sums.dtype, sums.shape, data}, Dtype::F32));
    counts_.emplace(sums.name, entry.counts == 0 ? float_as_data(entry.count)
                                                 : source_data(file_, entry.counts_begin,
                                                               entry.counts * sizeof(float)));
  }
}

Tensor ImatrixFile::importances(const std::vector<Row>& rows, uint64_t columns) const {
  const uint64_t row_bytes = columns * sizeof(float);
  std::vector<Segment> sums, counts;
  for (const Row& row : rows) {
    if (row.entry.empty()) {
      append_run(sums, zero_data(row_bytes), 0, row_bytes);
      append_run(counts, zero_data(sizeof(float)), 0, sizeof(float));
      continue;
    }
    const DataPtr all = sums_.find(row.entry)->second.data(),
                  count = counts_.find(row.entry)->second;
    const uint64_t start = row.number * row_bytes;
    append_run(sums, all, start, row_bytes);
    const uint64_t share = all->size() / (count->size() / sizeof(float));
    append_run(counts, count, start / share * sizeof(float), sizeof(float));
  }
  const auto kernel = [row_bytes](const Pass& pass) {
    for (uint64_t row = 0; row < pass.count; ++row)
      if (!mean_importances(pass.in[0].subspan(row * row_bytes, row_bytes),
                            pass.in[1].subspan(row * sizeof(float)),
                            pass.out[0].subspan(row * row_bytes)))
        fail("{}: an importance is negative or not finite", pass.job.inputs()[0].data->origin());
    return true;
  };
  const auto outputs = make_job({
      .label = "importances",
      .definition = "1",
      .units = rows.size(),
      .inputs = {{weave(1, std::move(sums)), row_bytes},
                 {weave(1, std::move(counts)), sizeof(float)}},
      .outputs = {{rows.size() * row_bytes, row_bytes}},
      .kernel = kernel,
  });
  return {Dtype::F32, {rows.size(), columns}, outputs.front()};
}

}  // namespace graftfs
