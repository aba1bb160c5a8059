#pragma once

// What a kernel learns from a whole small input, once for all its passes.

#include <atomic>

#include "overlay/tensor/job.h"

namespace graftfs {

// Copies share the value. Thread-safe: threads that race each find it, and find the same.
template <typename Value>
class Memo {
 public:
  Value get(const auto& find) const {
    if (!state_->is_known) {
      state_->value = find();
      state_->is_known = true;
    }
    return state_->value;
  }

 private:
  struct State {
    std::atomic<bool> is_known = false;
    std::atomic<Value> value{};
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

// Reads all of `data` as an array.
template <typename Element>
std::vector<Element> read_elements(const Data& data) {
  std::vector<Element> elements(data.size() / sizeof(Element));
  if (!elements.empty()) data.read(0, std::as_writable_bytes(std::span(elements)));
  return elements;
}

// Gives the bytes of `data`, but only if `check` does not throw for `witness`. `claim` says what is
// checked, with every parameter.
DataPtr checked_by(DataPtr data, DataPtr witness, std::string claim,
                   std::function<void(const Data& witness)> check);

}  // namespace graftfs
