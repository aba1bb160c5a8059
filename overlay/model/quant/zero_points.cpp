#include "overlay/model/quant/zero_points.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "codec/decode.h"
#include "overlay/tensor/memo.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

// Three words hold a whole number of codes of 2, 3, 4 or 8 bits.
using ThreeWords = __uint128_t;
constexpr uint64_t kThreeWordBytes = 12;

ThreeWords each_word(ThreeWords words, const auto& change) {
  ThreeWords result = 0;
  for (unsigned shift = 0; shift < 96; shift += 32)
    result |= ThreeWords{change(static_cast<uint32_t>(words >> shift), shift)} << shift;
  return result;
}

class ZeroCoder {
 public:
  explicit ZeroCoder(ZeroCoding coding)
      : coding_(coding),
        ones_(((ThreeWords{1} << 96) - 1) / ((1U << coding.bits) - 1)),
        middle_(ones_ << (coding.bits - 1)) {}

  ThreeWords middle() const { return middle_; }

  std::string definition() const {
    return fmt::format("1 {} {}", static_cast<int>(coding_.layout), coding_.bits);
  }

  ThreeWords to_plain(ThreeWords stored) const {
    if (coding_.layout == ColumnLayout::Awq) return reordered(stored, Towards::Rows);
    if (coding_.layout == ColumnLayout::Gptq) return stored;
    if (!borrows()) return ((stored & ~middle_) + ones_) ^ (stored & middle_);
    return each_word(stored,
                     [&](uint32_t word, unsigned shift) { return word + subtracted(shift); });
  }

  ThreeWords to_stored(ThreeWords plain) const {
    if (coding_.layout == ColumnLayout::Awq) return reordered(plain, Towards::Awq);
    if (coding_.layout == ColumnLayout::Gptq) return plain;
    if (!borrows()) return plain - ones_;
    return each_word(plain,
                     [&](uint32_t word, unsigned shift) { return word - subtracted(shift); });
  }

  // GPTQ's label is sometimes wrong, so the middle code counts under each of its conventions.
  bool is_symmetric(const Data& stored) const {
    std::vector<ThreeWords> forms{middle_};
    if (coding_.layout != ColumnLayout::Awq)
      for (const ColumnLayout layout : {ColumnLayout::GptqLessOne, ColumnLayout::GptqModelEarly})
        forms.push_back(ZeroCoder({layout, coding_.bits}).to_stored(middle_));
    std::vector<std::byte> piece;
    for (uint64_t offset = 0; offset < stored.size() && !forms.empty(); offset += piece.size()) {
      piece.resize(std::min(stored.size() - offset, kThreeWordBytes * 16 * kKiB));
      stored.read(offset, piece);
      const size_t head = std::min(piece.size(), kThreeWordBytes);
      if (std::memcmp(piece.data(), piece.data() + head, piece.size() - head) != 0) return false;
      std::erase_if(forms,
                    [&](ThreeWords form) { return std::memcmp(&form, piece.data(), head) != 0; });
    }
    return !forms.empty();
  }

 private:
  bool borrows() const {
    return coding_.layout == ColumnLayout::GptqModelEarly ||
           (coding_.layout == ColumnLayout::GptqLessOne && coding_.bits != 3);
  }

  uint32_t subtracted(unsigned shift) const {
    constexpr std::array<uint32_t, 3> kAtThreeBits{0x24924924, 0x92492492, 0x49249249};
    return coding_.bits == 3 ? kAtThreeBits.at(shift / 32) : static_cast<uint32_t>(ones_);
  }

  static ThreeWords reordered(ThreeWords words, Towards towards) {
    return each_word(words, [&](uint32_t word, unsigned /*shift*/) {
      uint32_t result = 0;
      for (unsigned nibble = 0; nibble < 8; ++nibble) {
        const unsigned row = kAwqRowOfNibble[nibble];
        result |= towards == Towards::Rows ? (word >> 4 * nibble & 15) << 4 * row
                                           : (word >> 4 * row & 15) << 4 * nibble;
      }
      return result;
    });
  }

  ZeroCoding coding_;
  ThreeWords ones_, middle_;
};

// `change` gets the whole input too, which it may read only if `reads_whole` is set.
Tensor changed_zeros(const Tensor& zeros, const std::string& label, const ZeroCoder& coder,
                     bool reads_whole, const auto& change) {
  const uint64_t size = zeros.data()->size();
  const auto kernel = [change](const Pass& pass) {
    for (size_t offset = 0; offset < pass.out[0].size(); offset += kThreeWordBytes) {
      const size_t length = std::min(kThreeWordBytes, pass.out[0].size() - offset);
      ThreeWords words = 0;
      std::memcpy(&words, &pass.in[0][offset], length);
      words = change(words, *pass.job.inputs()[0].data);
      std::memcpy(&pass.out[0][offset], &words, length);
    }
    return true;
  };
  JobSpec spec{.label = label,
               .definition = coder.definition(),
               .units = ceil_div(size, kThreeWordBytes),
               .inputs = {{zeros.data(), kThreeWordBytes}},
               .outputs = {{size, kThreeWordBytes}},
               .kernel = kernel};
  if (reads_whole) spec.inputs.push_back({zeros.data(), 0});
  return {Dtype::I32, zeros.shape(), make_job(std::move(spec)).front()};
}

}  // namespace

Tensor plain_zeros(const Tensor& stored, ZeroCoding coding, bool is_said_symmetric) {
  const ZeroCoder coder(coding);
  const auto change = [=, verdict = Memo<bool>()](ThreeWords words, const Data& whole) {
    const bool is_symmetric =
        is_said_symmetric && verdict.get([&] { return coder.is_symmetric(whole); });
    return is_symmetric ? coder.middle() : coder.to_plain(words);
  };
  return changed_zeros(stored, "plain zeros", coder, is_said_symmetric, change);
}

Tensor coded_zeros(const Tensor& plain, ZeroCoding coding) {
  const ZeroCoder coder(coding);
  return changed_zeros(plain, "coded zeros", coder, false,
                       [coder](ThreeWords words, const Data&) { return coder.to_stored(words); });
}

Tensor symmetric_zeros(const Shape& shape, ZeroCoding coding) {
  const ZeroCoder coder(coding);
  return changed_zeros(
      zeros(Dtype::I32, shape), "symmetric zeros", coder, false,
      [words = coder.to_stored(coder.middle())](ThreeWords, const Data&) { return words; });
}

DataPtr checked_symmetric(DataPtr data, const Tensor& stored, ZeroCoding coding) {
  const ZeroCoder coder(coding);
  return checked_by(std::move(data), stored.data(), "symmetric " + coder.definition(),
                    [coder](const Data& zeros) {
                      if (!coder.is_symmetric(zeros))
                        fail(
                            "{} has zero points of its own, although the config calls the weight "
                            "symmetric; correct `sym` or `zero_point` in the source's config, or "
                            "use `dequantize`",
                            zeros.origin());
                    });
}

}  // namespace graftfs
