#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "base/buffer.h"
#include "base/json.h"

namespace graftfs {

// Named records in memory that outlives the process. Wherever its one writer dies, the next finds
// every change that returned, and the one under way whole or not at all.
//
// The memory has a root word and two halves, one of which holds a log. A change is appended past
// the end of the log, or the live records are copied to the other half; only then does a single
// store to the root make it count. There is no lock or allocator in there for a death to leave
// broken. Thread-safe.
class Ledger {
 public:
  // `memory` starts at a page, and is zeros or what an earlier ledger left.
  explicit Ledger(Bytes memory);
  // Makes an empty ledger that is private to this process.
  explicit Ledger(size_t size);
  // Makes a private copy of a ledger that another process is writing.
  static std::unique_ptr<Ledger> copy_of(Bytes memory);

  // Throws if there is no room, and then changes nothing.
  void put(const std::string& key, const Json& value);
  void erase(const std::string& key);
  void erase_below(const std::string& prefix);
  // Null if there is none.
  Json get(const std::string& key) const;
  // The number of each key that consists of `prefix` and a number.
  std::vector<uint64_t> numbers(const std::string& prefix) const;

 private:
  struct Entry {
    ConstBytes whole, value;
  };

  void read_log();
  void append(const std::string& key, ConstBytes value);
  void compact();

  Buffer own_;
  const Bytes memory_;

  mutable std::mutex mutex_;
  std::map<std::string, Entry> entries_;
  uint64_t live_bytes_ = 0;
};

}  // namespace graftfs
