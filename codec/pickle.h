#pragma once

#include <deque>
#include <vector>

#include "base/bytes.h"

namespace graftfs {

inline constexpr uint64_t kMaxPickleBytes = 256 * kMiB;

// One object of a pickle, as it is described there. Nothing is imported or called to make it.
struct PickledObject {
  enum class Kind : uint8_t {
    Other,    // None, a float, bytes, or an integer past 64 bits.
    Integer,  // Also a bool.
    Text,
    Sequence,    // A tuple, list or set.
    Dict,        // `items` are keys and values in turn.
    Global,      // `module`.`text`
    Call,        // `callee`(*`arguments`), with the keys and values that are then set as `items`.
    Persistent,  // What the writer kept outside the pickle, under the id `arguments`.
  };

  Kind kind = Kind::Other;
  bool holds_persistent = false;  // At any depth. It may miss what only a cycle reaches.
  int64_t integer = 0;
  std::string_view module, text;
  const PickledObject *callee = nullptr, *arguments = nullptr;
  std::vector<const PickledObject*> items;

  bool is_global(std::string_view in, std::string_view name) const {
    return kind == Kind::Global && module == in && text == name;
  }
};

// The objects of a pickle of protocol 1 to 5. They may form cycles, and point into `bytes`.
class Pickle {
 public:
  explicit Pickle(std::string_view bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const PickledObject& root() const { return *root_; }

 private:
  std::deque<PickledObject> objects_;
  const PickledObject* root_;
};

}  // namespace graftfs
