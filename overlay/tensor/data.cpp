#include "overlay/tensor/data.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <unordered_set>

#include "base/error.h"
#include "overlay/tensor/reduction.h"

namespace graftfs {
namespace {

constexpr uint32_t kMaxExpressionDepth = 256;
constexpr uint32_t kMaxExpressionTerms = 1'000'000;
// Data with this few terms is not worth counting again for a part of it.
constexpr uint32_t kFewTerms = 16;

struct OwnedSourceData {
  OwnedSourceData(std::shared_ptr<const SourceFile> source, uint64_t offset, uint64_t length,
                  std::string name)
      : file(std::move(source)), tensor(std::move(name)), data(*file, offset, length, tensor) {}

  std::shared_ptr<const SourceFile> file;
  std::string tensor;
  SourceData data;
};

class InlineData final : public Data {
 public:
  InlineData(std::shared_ptr<const std::string> bytes, mode_t mode)
      : Data(inline_traits(*bytes, mode)), bytes_(std::move(bytes)) {}

  void read(uint64_t offset, Bytes out) const override {
    std::ranges::copy(bytes_of(*bytes_).subspan(offset, out.size()), out.begin());
  }
  void collect(uint64_t /*offset*/, uint64_t /*length*/, Needs& /*needs*/) const override {}
  std::string origin() const override { return "constant"; }

 private:
  std::shared_ptr<const std::string> bytes_;
};

class ZeroData final : public Data {
 public:
  explicit ZeroData(uint64_t size)
      : Data({.size = size, .digest = Hasher().add("zeros").add(size).finish()}) {}

  void read(uint64_t /*offset*/, Bytes out) const override {
    if (!out.empty()) std::memset(out.data(), 0, out.size());
  }
  void collect(uint64_t /*offset*/, uint64_t /*length*/, Needs& /*needs*/) const override {}
  std::string origin() const override { return "zeros"; }
};

}  // namespace

void Data::Traits::inherit(const Traits& input) {
  computed |= input.computed;
  mode &= input.mode;
  grain = std::max(grain, input.grain);
  depth = std::max(depth, input.depth + 1);
  terms += input.terms;
  if (depth > kMaxExpressionDepth)
    fail("a tensor passes through more than {} operations", kMaxExpressionDepth);
  if (terms > kMaxExpressionTerms)
    fail("a tensor is made from more than {} pieces", kMaxExpressionTerms);
}

uint32_t Data::terms_in(ByteRange range) const {
  if (range.length == size() || traits_.terms <= kFewTerms) return traits_.terms;
  return std::min<uint64_t>(traits_.terms, terms_in_part(range));
}

SourceData::SourceData(const SourceFile& file, uint64_t offset, uint64_t length,
                       std::string_view tensor)
    : Data({.size = length,
            .digest =
                Hasher().add("source").add(file.facts().identity).add(offset).add(length).finish(),
            .mode = file.facts().mode}),
      file_(&file),
      offset_(offset),
      tensor_(tensor) {}

std::string SourceData::origin() const {
  const std::string& label = file_->facts().label;
  return tensor_.empty() ? label : fmt::format("{}:{}", label, tensor_);
}

DataPtr source_data(std::shared_ptr<const SourceFile> file, uint64_t offset, uint64_t length,
                    std::string tensor) {
  const auto owned =
      std::make_shared<OwnedSourceData>(std::move(file), offset, length, std::move(tensor));
  return {owned, &owned->data};
}

DataPtr whole_file_data(std::shared_ptr<const SourceFile> file) {
  const uint64_t size = file->facts().size;
  return source_data(std::move(file), 0, size);
}

Data::Traits inline_traits(std::string_view bytes, mode_t mode) {
  return {.size = bytes.size(), .digest = Hasher().add("inline").add(bytes).finish(), .mode = mode};
}

DataPtr inline_data(std::string bytes, mode_t mode) {
  return inline_data(std::make_shared<const std::string>(std::move(bytes)), mode);
}

DataPtr inline_data(std::shared_ptr<const std::string> bytes, mode_t mode) {
  return std::make_shared<InlineData>(std::move(bytes), mode);
}

DataPtr zero_data(uint64_t size) { return std::make_shared<ZeroData>(size); }

void add_inputs_of_reductions(Needs& needs) {
  std::unordered_set<const Reduction*> seen;
  for (size_t next = 0; next < needs.reductions.size(); ++next) {
    const Reduction* reduction = needs.reductions[next];
    if (!seen.insert(reduction).second) continue;
    for (const JobInput& input : reduction->inputs())
      input.data->collect(0, input.data->size(), needs);
    for (const ReductionPtr& earlier : reduction->earlier())
      needs.reductions.push_back(earlier.get());
  }
}

std::vector<const SourceFile*> distinct_files(const std::vector<SourceSpan>& spans) {
  std::set<const SourceFile*> distinct;
  for (const SourceSpan& span : spans) distinct.insert(span.file);
  return {distinct.begin(), distinct.end()};
}

std::string read_all(const Data& data) {
  std::string bytes(data.size(), '\0');
  data.read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::string origin_of(std::string_view label, const std::vector<const Data*>& inputs) {
  constexpr size_t kShown = 3, kLongest = 2000;
  std::string list;
  size_t shown = 0;
  for (; shown < std::min(kShown, inputs.size()) && list.size() < kLongest; ++shown)
    list += (shown == 0 ? "" : ", ") + inputs[shown]->origin();
  if (shown < inputs.size()) list += fmt::format(" and {} more", inputs.size() - shown);
  return fmt::format("{}({})", label, list);
}

}  // namespace graftfs
