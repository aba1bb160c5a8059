#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "base/file.h"
#include "base/json.h"
#include "overlay/source/source_file.h"

namespace graftfs {

// Another process, which holds open files for this one and for its successors. Thread-safe.
class FileKeeper {
 public:
  virtual ~FileKeeper() = default;

  // Returns the id to fetch it by. The keeper shares the open file, with its locks and leases.
  virtual uint64_t keep(const File& file) = 0;
  // Not open if the keeper has none of that id. What a successor does not fetch is dropped.
  virtual File fetch(uint64_t id, const Path& name) = 0;
  // Does nothing until this process serves the mount, so that a failed start loses nothing.
  virtual void drop(uint64_t id) = 0;
  virtual bool may_drop() const = 0;
  // An inotify instance that the keeper holds too, if there was one to be had.
  virtual const File& inotify() const = 0;
};

// All that one plan learned from the disk and the Hub. Given the same journal, another process
// makes the same plan, whatever has become of the recipe and the sources. Without a keeper, or once
// it is closed, it records nothing. Thread-safe.
class Journal {
 public:
  enum class Holds : uint8_t {
    ForThisPlan,
    UntilReload  // A view that heals is planned with the same answer.
  };
  // Each keeps one source open in the keeper, by its id there.
  using KeptFiles = std::map<uint64_t, std::shared_ptr<const void>>;

  explicit Journal(std::shared_ptr<FileKeeper> keeper = nullptr) : keeper_(std::move(keeper)) {}
  // `answers` are another journal's.
  Journal(std::shared_ptr<FileKeeper> keeper, const Json& answers);

  // Null if it records nothing.
  std::shared_ptr<FileKeeper> keeper() const { return is_closed_ ? nullptr : keeper_; }

  // The answer that this question had before, or else that of `ask`. An error is not recorded.
  template <typename Ask>
  auto recall(std::initializer_list<std::string_view> question, const Ask& ask,
              Holds holds = Holds::ForThisPlan) -> decltype(ask()) {
    if (!keeper()) return ask();
    const std::string key = key_of(question, holds);
    if (const std::optional<Json> known = find(key)) return known->get<decltype(ask())>();
    auto answer = ask();
    add(key, answer);
    return answer;
  }

  bool exists(const Path& path, Holds holds = Holds::ForThisPlan);
  bool is_directory(const Path& path, Holds holds = Holds::ForThisPlan);
  // As std::filesystem::weakly_canonical.
  Path real_path(const Path& path);
  std::string read_file(const Path& path, uint64_t limit, Holds holds = Holds::ForThisPlan);
  // Has `read` fill `out`, unless the bytes are recorded. An ordinary model's headers and configs
  // are all recorded. For any other read, the file must still be as it was.
  void read(const SourceFile& file, uint64_t offset, Bytes out, const std::function<void()>& read);

  // Calls `make` unless the journal has that file already.
  void hold(uint64_t id, const std::function<std::shared_ptr<const void>()>& make);

  Json answers(Holds least = Holds::ForThisPlan) const;
  // Forgets all but what holds until a reload.
  KeptFiles close();

 private:
  static std::string key_of(std::initializer_list<std::string_view> question, Holds holds);
  std::optional<Json> find(const std::string& key) const;
  void add(const std::string& key, Json answer);

  const std::shared_ptr<FileKeeper> keeper_;
  std::atomic<bool> is_closed_ = false;
  std::atomic<uint64_t> bytes_read_ = 0;

  mutable std::mutex mutex_;
  std::map<std::string, Json> answers_;
  KeptFiles files_;
};

}  // namespace graftfs
