#include "overlay/plan/watched_save.h"

#include <fcntl.h>

#include <algorithm>
#include <mutex>

#include "base/error.h"
#include "overlay/format/training.h"
#include "overlay/model/tokenizer.h"
#include "overlay/source/file_names.h"
#include "overlay/source/local/local_folder.h"
#include "overlay/source/local/read_lease.h"

namespace graftfs {
namespace {

constexpr int64_t kSecondInTicks = 1'000'000'000;

// Lists `depth` levels of subfolders, and one more below a save, which may have its config there.
// Returns whether it met a save.
bool list_around_save(const Path& folder, const std::string& prefix, int depth,
                      std::vector<std::string>& names) {
  std::vector<std::string> subfolders;
  bool is_save = false, has_latest = false;
  std::error_code error, ignored;
  for (std::filesystem::directory_iterator entry(folder / prefix, error);
       !error && entry != end(entry); entry.increment(error)) {
    const std::string name = entry->path().filename();
    (entry->is_directory(ignored) ? subfolders : names).push_back(prefix + name);
    is_save = is_save || marks_training_save(name);
    has_latest |= names_latest_save(name);
  }
  bool has_save = is_save;
  if (depth > 0 || (depth == 0 && is_save))
    for (const std::string& subfolder : subfolders)
      has_save |= list_around_save(folder, subfolder + '/',
                                   prefix.empty() && has_latest ? depth : depth - 1, names);
  return has_save;
}

// A log beside the save may never stop changing, and no loader reads it.
bool is_setting_of_save(const std::string& path) {
  const std::string name = Path(path).filename();
  return names_latest_save(name) ||
         ((name.ends_with(".json") || name.ends_with(".jinja") || is_tokenizer_file(name)) &&
          !describes_training(name));
}

Digest stamp_of_input(const struct stat& status) {
  return Hasher().add(bytes_mark(status)).add(nanoseconds(status.st_ctim)).finish();
}

// All zeros for a file that is gone.
struct stat status_or_none(const Path& file) {
  struct stat status {};
  if (::stat(file.c_str(), &status) != 0) status = {};
  return status;
}

struct TimeOfWriting {
  int64_t start, end;
  bool has_own_time;  // It was not copied with the time of its original.
};

// A file that is overwritten keeps its birth time, so its size must bound how long that took.
TimeOfWriting estimate_writing(const Path& file) {
  constexpr uint64_t kSlowestTicksPerByte = 100, kLargestFile = uint64_t{1} << 50;  // 10 MB/s.
  struct statx status {};
  ::statx(AT_FDCWD, file.c_str(), 0, STATX_BTIME | STATX_MTIME | STATX_SIZE, &status);
  const int64_t end = nanoseconds({status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec}),
                birth = (status.stx_mask & STATX_BTIME) != 0
                            ? nanoseconds({status.stx_btime.tv_sec, status.stx_btime.tv_nsec})
                            : 0;
  const int64_t earliest =
      end - static_cast<int64_t>(std::min<uint64_t>(status.stx_size, kLargestFile) *
                                 kSlowestTicksPerByte);
  return {birth <= end ? std::max(birth, earliest) : earliest, end, birth <= end};
}

}  // namespace

uint64_t bytes_mark(const struct stat& status) {
  return leading_bits(
      Hasher().add(status.st_ino).add(status.st_size).add(nanoseconds(status.st_mtim)).finish());
}

bool is_open_for_writing(const Path& file) {
  const File opened(file, O_RDONLY);
  return ReadLease(opened).writers() == ReadLease::Writers::Some;
}

void require_whole_save(const Checkpoint& model) {
  if (model.stored->save_prefix) return;
  // Trainer leaves an adapter without tensors before DeepSpeed begins its own save.
  const auto is_absent = [](const auto& entry) { return entry.second.is_absent(); };
  if (model.tensors.empty() || std::ranges::any_of(model.tensors, is_absent))
    fail("{}: it lacks tensors", model.stored->label);
  if (!model.header.has_value() && model.read_json().empty() &&
      model.read_json(kAdapterConfigFile).empty())
    fail("{}: it has no config", model.stored->label);
}

std::vector<std::string> names_around_save(const Path& folder) {
  std::vector<std::string> names;
  if (!list_around_save(folder, "", 1, names)) return {};
  std::ranges::sort(names);
  return names;
}

// Notes the state of each file just before it is first opened, so that no change is missed.
class WatchedSave::Recorder final : public Folder {
 public:
  Recorder(WatchedSave& save, FolderPtr folder) : save_(save), folder_(std::move(folder)) {}

  const std::string& label() const override { return folder_->label(); }
  const std::vector<std::string>& names() const override { return folder_->names(); }
  SourceFilePtr open(const std::string& name) override {
    if (is_setting_of_save(name)) note(name, false);
    return folder_->open(name);
  }
  SourceFilePtr open_weights(const std::string& name) override {
    note(name, name.starts_with(save_.prefix_) && !is_setting_of_save(name));
    return folder_->open_weights(name);
  }

  void note(const std::string& name, bool holds_weights) {
    const struct stat status = status_or_none(save_.folder_ / name);
    const std::lock_guard lock(mutex_);
    save_.inputs_.emplace(name, stamp_of_input(status));
    if (holds_weights) save_.weights_.emplace(name, bytes_mark(status));
  }

 private:
  WatchedSave& save_;
  const FolderPtr folder_;
  std::mutex mutex_;
};

WatchedSave::WatchedSave(Path folder, std::vector<std::string> names, const WatchedSave* earlier)
    : folder_(std::move(folder)), names_(std::move(names)) {
  if (earlier != nullptr) {
    if (!earlier->error_.empty()) arrived_ = earlier->arrived_;
    std::ranges::set_difference(names_, earlier->names_, std::inserter(arrived_, arrived_.end()));
  }
  try {
    read();
  } catch (const OutOfDescriptors&) {
    throw;
  } catch (const std::runtime_error& error) {
    error_ = describe(error);
  }
}

void WatchedSave::read() {
  Diagnostics ignored;
  const auto recorder = std::make_shared<Recorder>(
      *this, open_local_folder(folder_, folder_.lexically_normal(), {.files = {false}}, ignored));
  const std::optional<FoundSave> found = find_training_save(*recorder);
  if (found) prefix_ = found->prefix;
  for (const std::string& name : names_)
    if (prefix_.starts_with(name.substr(0, name.rfind('/') + 1)) && is_setting_of_save(name))
      recorder->note(name, false);
  require_whole_save(CheckpointReader(1, false).read({recorder}, {}, ignored));
}

Digest WatchedSave::stamp() const {
  Hasher hasher;
  for (const auto& [name, input] : inputs_) hasher.add(name).add(input);
  return hasher.finish();
}

bool WatchedSave::has_changed() const {
  return std::ranges::any_of(inputs_, [&](const auto& input) {
    return stamp_of_input(status_or_none(folder_ / input.first)) != input.second;
  });
}

bool WatchedSave::has_writer() const {
  return std::ranges::any_of(inputs_, [&](const auto& input) {
    const Path file = folder_ / input.first;
    return S_ISREG(status_or_none(file).st_mode) && is_open_for_writing(file);
  });
}

bool WatchedSave::mixes_saves(const FileMarks& last_save) const {
  const auto kept = std::ranges::count_if(last_save, [&](const auto& old) {
    return weights_.contains(old.first) && weights_.at(old.first) == old.second;
  });
  return kept > 0 ? kept < std::ssize(last_save) : has_pause();
}

// The ranks of one save write together, and a copy writes one file after another. So files that are
// parted by a time in which nothing was written are of two saves.
bool WatchedSave::has_pause() const {
  const std::string metadata = prefix_ + ".metadata";
  int64_t first = INT64_MAX, last = INT64_MIN;
  std::vector<TimeOfWriting> times;
  for (const std::string& name : names_) {
    const int64_t end = times.emplace_back(estimate_writing(folder_ / name)).end;
    if (name == metadata || !weights_.contains(name) || arrived_.contains(name)) continue;
    first = std::min(first, end);
    last = std::max(last, end);
  }
  int64_t longest_pause = 60 * kSecondInTicks;
  // DCP writes its metadata once every rank has finished.
  if (weights_.contains(metadata)) {
    const TimeOfWriting ending = estimate_writing(folder_ / metadata);
    if (ending.end >= last && ending.has_own_time) return false;
    if (ending.end >= first && ending.end < last) longest_pause = kSecondInTicks;
  }
  std::ranges::sort(times, {}, &TimeOfWriting::start);
  int64_t reached = first;
  for (const TimeOfWriting& each : times) {
    if (reached >= last) break;
    if (each.start > reached + longest_pause) return true;
    reached = std::max(reached, each.end);
  }
  return false;
}

bool WatchedSave::awaits_ranks(const FileMarks& previous) const {
  constexpr time_t kLatestStartSeconds = 30;
  const auto is_piece = [](const auto& file) {
    return file.first.ends_with(kShardEnding) &&
           marks_training_save(Path(file.first).filename().native());
  };
  return weights_.size() < previous.size() && std::ranges::all_of(previous, is_piece) &&
         std::ranges::any_of(weights_, [&](const auto& file) {
           return is_piece(file) &&
                  std::abs(std::time(nullptr) - status_or_none(folder_ / file.first).st_ctime) <
                      kLatestStartSeconds;
         });
}

}  // namespace graftfs
