#include "overlay/source/remote/hub_file.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/buffer.h"

namespace graftfs {
namespace {

// A read downloads within one such window of the file at a time.
constexpr uint64_t kHubWindowBytes = 4 * kMiB;
constexpr unsigned kMaxFruitlessFetches = 3;

// What a request may take beyond its need, to spare a round trip.
uint64_t slack_for(uint64_t file_size) { return std::min(file_size / 1024, 64 * kKiB); }

// Names the state of a cache file whose hash has been checked.
Digest checked_note_key(const Digest& identity, const struct stat& status) {
  return Hasher()
      .add("checked download")
      .add(identity)
      .add(status.st_ino)
      .add(static_cast<uint64_t>(nanoseconds(status.st_ctim)))
      .finish();
}

}  // namespace

// Makes readers of one window take turns, so that it is downloaded once.
class HubFile::WindowClaim {
 public:
  WindowClaim(const HubFile& file, uint64_t window, Deadline deadline)
      : file_(file), window_(window) {
    std::unique_lock lock(file.mutex_);
    const auto claim = [&] { return file.busy_windows_.insert(window).second; };
    if (!file.window_freed_.wait_until(lock, deadline, claim)) {
      fail("{}: the download did not arrive by the deadline", file.facts().label);
    }
  }
  WindowClaim(const WindowClaim&) = delete;
  ~WindowClaim() {
    const std::lock_guard lock(file_.mutex_);
    file_.busy_windows_.erase(window_);
    file_.window_freed_.notify_all();
  }

 private:
  const HubFile& file_;
  uint64_t window_;
};

HubFile::HubFile(Facts known, ListedFile listed, Url url, std::shared_ptr<HubClient> client,
                 std::shared_ptr<CacheStore> cache, std::shared_ptr<Journal> journal)
    : SourceFile(std::move(known)),
      listed_(std::move(listed)),
      url_(std::move(url)),
      client_(std::move(client)),
      cache_(std::move(cache)),
      journal_(std::move(journal)),
      store_(cache_ ? cache_->entry(Hasher().add("hub ranges").add(facts().identity).finish(),
                                    "hub", facts().label)
                    : nullptr,
             facts().identity, facts().size) {}

bool HubFile::is_small() const {
  return facts().size <= kSmallBytes && !facts().name.ends_with(".safetensors");
}

void HubFile::read(uint64_t offset, Bytes out) const {
  journal_->read(*this, offset, out, [&] { read_or_fetch(offset, out); });
}

void HubFile::read_or_fetch(uint64_t offset, Bytes out) const {
  if (offset > facts().size || out.size() > facts().size - offset) {
    fail("{}: cannot read past the end", facts().label);
  }
  for (unsigned fetches = 0; !out.empty();) {
    const size_t got = store_.read(offset, out);
    check_download();
    if (got > 0) {
      offset += got;
      out = out.subspan(got);
      fetches = 0;
    } else if (++fetches <= kMaxFruitlessFetches) {
      fetch_window({offset, out.size()});
    } else {
      fail_to_keep();
    }
  }
}

// Another reader's fetch of the same window may bring only a part of it.
void HubFile::fetch(ByteRange range) const {
  for (unsigned fruitless = 0; fruitless <= kMaxFruitlessFetches;) {
    check_download();
    const Ranges gaps = missing({range});
    if (gaps.empty()) return;
    fruitless = gaps.front().offset > range.offset ? 0 : fruitless + 1;
    range = {gaps.front().offset, end_of(range) - gaps.front().offset};
    fetch_window(gaps.front());
  }
  fail_to_keep();
}

void HubFile::fail_to_keep() const {
  fail("{}: the cache does not keep what is written to it; check its disk", facts().label);
}

Ranges HubFile::ranges_to_fetch(ByteRange needed, ByteRange window) const {
  if (!serving_) {
    // The first bytes of a shard are read to learn the length of its header, which comes next.
    if (needed.offset == 0) needed.length = std::max(needed.length, slack_for(facts().size));
    return {needed};
  }
  const std::lock_guard lock(mutex_);
  Ranges ranges = clip(used_, {end_of(needed), end_of(window) - end_of(needed)});
  ranges.insert(ranges.begin(), needed);
  return ranges;
}

void HubFile::fetch_window(ByteRange needed) const {
  const Deadline deadline =
      serving_ ? Deadline::clock::now() + client_->settings().read_deadline : kNoDeadline;
  const ByteRange window{needed.offset / kHubWindowBytes * kHubWindowBytes, kHubWindowBytes};
  needed.length = std::min(needed.length, end_of(window) - needed.offset);
  {
    const WindowClaim claim(*this, window.offset, deadline);
    const Ranges gaps = missing(ranges_to_fetch(needed, window));
    if (gaps.empty() || gaps.front().offset > needed.offset) return;
    fetch_request(group_into_requests(gaps, kHubWindowBytes, slack_for(facts().size)).front(),
                  deadline, nullptr);
  }
  check_if_whole();
}

void HubFile::fetch_ahead(const Ranges& request, const Ranges& wanted, Progress& progress) const {
  std::unique_lock alone(single_pass_, std::defer_lock);
  if (client_->ignores_ranges()) alone.lock();
  const Ranges gaps = missing(alone ? wanted : request);
  if (!gaps.empty()) fetch_request(gaps, kNoDeadline, &progress);
}

void HubFile::fetch_request(const Ranges& request, Deadline deadline, Progress* progress) const {
  bool sound = true;
  with_context(facts().label, [&] {
    if (is_small()) {
      sound = fetch_small(deadline);
      if (progress != nullptr) progress->advance(facts().size);
    } else {
      fetch_blocks(request, deadline, progress);
    }
  });
  if (!sound) fail_wrong_hash();
}

bool HubFile::fetch_small(Deadline deadline) const {
  std::string content;
  client_->get_range(url_, facts().size, {0, facts().size}, deadline,
                     [&](uint64_t /*offset*/, ConstBytes bytes) { content += text_of(bytes); });
  if (!listed_.has_hash(listed_.start_hash().update(bytes_of(content)))) return false;
  store_.make_room(whole());
  store_.write(0, bytes_of(content));
  return true;
}

void HubFile::fetch_blocks(const Ranges& request, Deadline deadline, Progress* progress) const {
  uint64_t start = 0;
  std::string pending;
  const auto flush = [&] { store_.write(start, bytes_of(std::exchange(pending, {}))); };
  const auto keep = [&](uint64_t offset, ConstBytes bytes) {
    for (const ByteRange& part : clip(request, {offset, bytes.size()})) {
      if (part.offset != start + pending.size() || pending.size() + part.length > kMaxBlockBytes) {
        flush();
        start = part.offset;
      }
      pending += text_of(bytes.subspan(part.offset - offset, part.length));
      if (progress != nullptr) progress->advance(part.length);
    }
  };
  const ByteRange span{request.front().offset, end_of(request.back()) - request.front().offset};
  try {
    client_->get_range(url_, facts().size, span, deadline, keep);
  } catch (const HubUnavailable&) {
    flush();  // The next run resumes from here.
    throw;
  }
  flush();
}

Ranges HubFile::missing(const Ranges& ranges) const {
  Ranges gaps = store_.missing(ranges);
  return is_small() && !gaps.empty() ? whole() : gaps;
}

uint64_t HubFile::missing_bytes(const std::vector<ByteRange>& ranges) const {
  return total_length(missing(ranges));
}

Ranges HubFile::lacking(const Ranges& ranges) const {
  if (!recall_check()) store_.drop_damaged(ranges);
  return missing(ranges);
}

void HubFile::require_same_download() const {
  recall_check();
  const std::optional<Download> now = download();
  if (!now) return;
  const auto [id, was_checked] = journal_->recall(
      {"download", facts().label}, [&] { return std::pair(now->id, now->is_checked); });
  if (!was_checked && id != now->id)
    fail("{}: the --lazy download that was being served is gone", facts().label);
}

void HubFile::start_serving(Ranges used, bool lazy) const {
  recall_check();
  const std::lock_guard lock(mutex_);
  used_ = std::move(used);
  serving_ = true;
  lazy_ = lazy;
}

std::optional<std::chrono::seconds> HubFile::lazy_deadline() const {
  return lazy_ && !checked_ ? std::optional(client_->settings().read_deadline) : std::nullopt;
}

std::optional<SourceFile::Download> HubFile::download() const {
  if (is_small()) return std::nullopt;
  return Download{Hasher().add(facts().identity).add(store_.download_id()).finish(), checked_};
}

// Whether this process, or an earlier one, has checked the whole file as it is now.
bool HubFile::recall_check() const {
  if (checked_) return true;
  const File* file = store_.missing(whole()).empty() ? store_.whole_file() : nullptr;
  if (file == nullptr) return false;
  const struct stat status = file->status();
  if (!cache_->recall(checked_note_key(facts().identity, status))) return false;
  checked_at_ = nanoseconds(status.st_ctim);
  checked_file_ = file;
  return checked_ = true;
}

uint64_t HubFile::unchecked_bytes() const {
  return is_small() || recall_check() || !store_.missing(whole()).empty() ? 0 : facts().size;
}

void HubFile::check_if_whole(Progress* progress) const {
  const std::lock_guard lock(checking_);
  check_download();
  if (unchecked_bytes() == 0) return;

  const File* file = store_.whole_file();
  struct stat before {};
  if (file != nullptr) before = file->status();
  Hasher check = listed_.start_hash();
  Buffer buffer(kMaxBlockBytes);
  for (uint64_t offset = 0; offset < facts().size;) {
    const size_t got = store_.read(offset, buffer.bytes());
    if (got == 0) return;  // Damaged, so not whole after all.
    check.update(buffer.bytes().first(got));
    offset += got;
    if (progress != nullptr) progress->advance(got);
  }
  if (!listed_.has_hash(check)) {
    wrong_ = true;
    store_.discard();
    fail_wrong_hash();
  }
  if (file != nullptr && ::fsync(file->fd()) == 0) {
    cache_->remember(checked_note_key(facts().identity, before), "sound");
    checked_at_ = nanoseconds(before.st_ctim);
    checked_file_ = file;
  }
  checked_ = true;
}

void HubFile::fail_wrong_hash() const {
  fail("{}: the download does not have the {} that the Hub lists, and was dropped; try again",
       facts().label, facts().sha256 ? "SHA-256" : "hash");
}

void HubFile::check_download() const {
  if (wrong_) fail_wrong_hash();
}

// Another process may have been the one to complete the file and check it.
bool HubFile::is_stale() const {
  if (!checked_ && store_.is_discarded()) wrong_ = true;
  return wrong_ || damaged_;
}

void HubFile::check_unchanged() const {
  if (is_stale()) check_download();
  // The rest is only for those who read local() directly: read() checks its own bytes.
  const File* file = checked_file_;
  if (file == nullptr) return;
  const int64_t change_time = file->change_time();
  if (change_time == checked_at_) return;
  store_.drop_damaged(whole());
  damaged_ = store_.whole_file() == nullptr;
  if (damaged_) fail("{}: its copy in the cache is damaged; try again", facts().label);
  checked_at_ = change_time;
}

}  // namespace graftfs
