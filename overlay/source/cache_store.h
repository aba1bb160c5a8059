#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/digest.h"
#include "base/file.h"

namespace graftfs {

// One folder of the cache. No process evicts it while this object lives. Thread-safe.
class CacheEntry {
 public:
  virtual ~CacheEntry() = default;

  // Exists once reserve() has succeeded, in this or another process. Its files are the
  // holder's to choose, apart from entry.json.
  virtual const Path& folder() const = 0;
  // Sets aside `bytes` in all for the entry, evicting others if need be. False if they do not
  // fit, or the cache cannot be written.
  virtual bool reserve(uint64_t bytes) = 0;
  // The right to write, which one process has at a time. Never waits.
  virtual bool try_lock() = 0;
  virtual void unlock() = 0;
};

// What outlives a process. The cache implements it, and may forget anything at any time.
class CacheStore {
 public:
  virtual ~CacheStore() = default;

  // Small checksummed notes. Neither call throws.
  virtual std::optional<std::string> recall(const Digest& key) = 0;
  virtual void remember(const Digest& key, std::string_view note) = 0;

  // Null when the cache is off. `kind` and `label` are what `cache ls` shows.
  virtual std::shared_ptr<CacheEntry> entry(const Digest& key, std::string_view kind,
                                            std::string_view label) = 0;
};

}  // namespace graftfs
