#include "overlay/tensor/listed_text.h"

#include <algorithm>
#include <mutex>

#include "base/error.h"

namespace graftfs {
namespace {

class ListedText final : public Data {
 public:
  ListedText(const Traits& traits, std::function<TextItems()> list)
      : Data(traits), list_(std::move(list)) {}

  void read(uint64_t offset, Bytes out) const override {
    measure();
    const size_t group = std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1;
    const uint64_t skipped = offset - starts_[group];
    std::string text;
    for (size_t item = group * kGroupItems; text.size() < skipped + out.size(); ++item)
      items_.append(item, text);
    std::ranges::copy(bytes_of(text).subspan(skipped, out.size()), out.begin());
  }
  void collect(uint64_t /*offset*/, uint64_t /*length*/, Needs& /*needs*/) const override {}
  std::string origin() const override { return "constant"; }

 private:
  static constexpr size_t kGroupItems = 128;

  void measure() const {
    const std::lock_guard lock(mutex_);
    if (!starts_.empty()) return;
    items_ = list_();
    std::vector<uint64_t> starts;
    uint64_t length = 0;
    std::string text;
    for (size_t item = 0; item < items_.count; ++item, length += text.size()) {
      if (item % kGroupItems == 0) starts.push_back(length);
      text.clear();
      items_.append(item, text);
    }
    if (length != size()) fail("a text of {} bytes was planned with {}", length, size());
    starts_ = std::move(starts);
  }

  const std::function<TextItems()> list_;
  mutable std::mutex mutex_;  // Held to set these two, which then never change.
  mutable TextItems items_;
  mutable std::vector<uint64_t> starts_;  // Where each group of items starts.
};

}  // namespace

DataPtr listed_text(const Data::Traits& traits, std::function<TextItems()> list) {
  return std::make_shared<ListedText>(traits, std::move(list));
}

}  // namespace graftfs
