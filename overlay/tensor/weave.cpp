#include <algorithm>
#include <cstring>
#include <utility>

#include "base/buffer.h"
#include "base/error.h"
#include "codec/dtype.h"
#include "overlay/tensor/data.h"

namespace graftfs {
namespace {

// Reading this much that is not wanted costs about as much as one more read.
constexpr uint64_t kCheapGap = 8 * kKiB;
constexpr uint64_t kWeaveBandBytes = 256 * kKiB;

ByteRange range_of(const Segment& segment, uint64_t rows) {
  return {segment.start, (rows - 1) * segment.stride + segment.length};
}

Data::Traits weave_traits(uint64_t rows, const std::vector<Segment>& segments) {
  Data::Traits traits;
  Hasher hasher;
  hasher.add("weave").add(rows);
  for (const Segment& segment : segments) {
    const auto reach = static_cast<__uint128_t>(rows - 1) * segment.stride + segment.start;
    if (reach + segment.length > segment.data->size())
      fail("a cut reaches past the end of a tensor");
    if (static_cast<__uint128_t>(rows) * segment.length + traits.size > kMaxBytes)
      fail("a tensor would be over the limit of 1 PiB");
    traits.size += rows * segment.length;
    Data::Traits part = segment.data->traits();
    part.terms = segment.data->terms_in(range_of(segment, rows));
    traits.inherit(part);
    hasher.add(segment.data->traits().digest)
        .add(segment.start)
        .add(segment.length)
        .add(segment.stride);
  }
  traits.digest = hasher.finish();
  return traits;
}

class Weave final : public Data {
 public:
  Weave(uint64_t rows, std::vector<Segment> segments)
      : Data(weave_traits(rows, segments)),
        segments_(std::move(segments)),
        row_bytes_(size() / rows) {
    uint64_t column = 0;
    for (const Segment& segment : segments_)
      columns_.push_back(std::exchange(column, column + segment.length));
  }

  void read(uint64_t offset, Bytes out) const override {
    each_block(offset, out.size(), [&](const Segment& block, uint64_t rows, uint64_t position) {
      read_block(block, rows, out.subspan(position - offset));
    });
  }

  void collect(uint64_t offset, uint64_t length, Needs& needs) const override {
    each_block(offset, length, [&](const Segment& block, uint64_t rows, uint64_t /*position*/) {
      block.data->collect(block.start, range_of(block, rows).length, needs);
    });
  }

  std::string origin() const override {
    std::vector<const Data*> inputs;
    for (const Segment& segment : segments_) inputs.push_back(segment.data.get());
    return origin_of(inputs.size() == 1 ? "slice" : "join", inputs);
  }

  std::optional<SourceSpan> as_span() const override {
    if (segments_.size() != 1 || row_bytes_ != size()) return std::nullopt;
    const auto whole = segments_[0].data->as_span();
    if (!whole) return std::nullopt;
    return SourceSpan{whole->file, whole->offset + segments_[0].start, size()};
  }

 private:
  uint64_t terms_in_part(ByteRange range) const override {
    uint64_t terms = 1;
    each_block(range.offset, range.length,
               [&](const Segment& block, uint64_t rows, uint64_t /*position*/) {
                 terms += block.data->terms_in(range_of(block, rows));
               });
    return terms;
  }

  // Cuts a range into blocks, each the same columns of one segment over some rows, and calls
  // `visit(block, rows, position of its first byte)`.
  void each_block(uint64_t offset, uint64_t length, const auto& visit) const {
    for (const uint64_t end = offset + length; offset < end;) {
      const uint64_t row = offset / row_bytes_, left = offset % row_bytes_;
      const uint64_t right = std::min(row_bytes_, left + end - offset);
      const uint64_t rows = right - left == row_bytes_ ? (end - offset) / row_bytes_ : 1;
      size_t index = std::ranges::upper_bound(columns_, left) - columns_.begin() - 1;
      for (; index < segments_.size() && columns_[index] < right; ++index) {
        const Segment& segment = segments_[index];
        const uint64_t from = std::max(left, columns_[index]);
        const uint64_t to = std::min(right, columns_[index] + segment.length);
        const uint64_t start = segment.start + row * segment.stride + from - columns_[index];
        visit(Segment{segment.data, start, to - from, segment.stride}, rows,
              row * row_bytes_ + from);
      }
      offset += rows * (right - left);
    }
  }

  void read_block(const Segment& block, uint64_t rows, Bytes out) const {
    const bool dense = block.stride <= block.length + kCheapGap;
    const uint64_t band_bytes = std::max(kWeaveBandBytes, block.data->traits().grain);
    const uint64_t band_rows =
        dense ? std::min(rows, band_bytes / std::max<uint64_t>(block.stride, 1)) : 1;
    if (band_rows <= 1) {
      for (uint64_t row = 0; row < rows; ++row)
        block.data->read(block.start + row * block.stride,
                         out.subspan(row * row_bytes_, block.length));
      return;
    }
    Buffer band((band_rows - 1) * block.stride + block.length);
    for (uint64_t first = 0; first < rows; first += band_rows) {
      const uint64_t count = std::min(band_rows, rows - first);
      block.data->read(block.start + first * block.stride,
                       band.bytes().first((count - 1) * block.stride + block.length));
      for (uint64_t row = 0; row < count; ++row)
        std::memcpy(&out[(first + row) * row_bytes_], &band.bytes()[row * block.stride],
                    block.length);
    }
  }

  std::vector<Segment> segments_;
  std::vector<uint64_t> columns_;  // Where each segment starts in a row.
  uint64_t row_bytes_;
};

}  // namespace

DataPtr weave(uint64_t rows, std::vector<Segment> segments) {
  std::erase_if(segments, [](const Segment& segment) { return segment.length == 0; });
  if (rows == 0 || segments.empty()) return zero_data(0);
  if (Segment& only = segments.front(); segments.size() == 1) {
    if (only.stride == only.length) only.length *= std::exchange(rows, 1);
    if (rows == 1 && only.start == 0 && only.length == only.data->size()) return only.data;
  }
  return std::make_shared<Weave>(rows, std::move(segments));
}

DataPtr slice(DataPtr data, uint64_t offset, uint64_t length) {
  return weave(1, {{std::move(data), offset, length, 0}});
}

DataPtr join(const std::vector<DataPtr>& parts) {
  std::vector<Segment> segments;
  segments.reserve(parts.size());
  for (const DataPtr& part : parts) segments.push_back({part, 0, part->size(), 0});
  return weave(1, std::move(segments));
}

}  // namespace graftfs
