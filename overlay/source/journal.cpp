#include "overlay/source/journal.h"

#include <algorithm>
#include <utility>

namespace graftfs {
namespace {

constexpr uint64_t kLongestRecordedRead = 512 * kKiB;
// Configs are read last and edited most, so headers must leave room for them.
constexpr uint64_t kRoomForHeaders = kMiB, kRoomForConfigs = 2 * kMiB;

char mark_of(Journal::Holds holds) { return holds == Journal::Holds::UntilReload ? '+' : '-'; }

}  // namespace

Journal::Journal(std::shared_ptr<FileKeeper> keeper, const Json& answers)
    : keeper_(std::move(keeper)) {
  for (const Json& entry : answers) answers_.emplace(entry.at(0).get<std::string>(), entry.at(1));
}

std::string Journal::key_of(std::initializer_list<std::string_view> question, Holds holds) {
  std::string key(1, mark_of(holds));
  for (const std::string_view part : question) key.append(part).push_back('\0');
  return key;
}

std::optional<Json> Journal::find(const std::string& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = answers_.find(key);
  if (found == answers_.end()) return std::nullopt;
  return std::make_optional(found->second);
}

void Journal::add(const std::string& key, Json answer) {
  const std::lock_guard lock(mutex_);
  answers_.emplace(key, std::move(answer));
}

bool Journal::exists(const Path& path, Holds holds) {
  std::error_code ignored;
  return recall(
      {"exists", path.native()}, [&] { return std::filesystem::exists(path, ignored); }, holds);
}

bool Journal::is_directory(const Path& path, Holds holds) {
  std::error_code ignored;
  return recall(
      {"is folder", path.native()}, [&] { return std::filesystem::is_directory(path, ignored); },
      holds);
}

Path Journal::real_path(const Path& path) {
  return recall({"real path", path.native()},
                [&] { return std::filesystem::weakly_canonical(path).string(); });
}

std::string Journal::read_file(const Path& path, uint64_t limit, Holds holds) {
  return recall(
      {"text", path.native()}, [&] { return graftfs::read_file(path, limit); }, holds);
}

void Journal::read(const SourceFile& file, uint64_t offset, Bytes out,
                   const std::function<void()>& read) {
  if (is_closed_ || !keeper_ || out.size() > kLongestRecordedRead) return read();
  const SourceFile::Facts& facts = file.facts();
  const std::string key = key_of(
      {"bytes", facts.label, to_hex(facts.identity), fmt::format("{}+{}", offset, out.size())},
      Holds::ForThisPlan);
  if (const std::optional<Json> known = find(key)) {
    std::ranges::copy(bytes_of(known->get_ref<const std::string&>()), out.begin());
    return;
  }
  read();
  if (bytes_read_ + out.size() >
      (facts.name.ends_with(".json") ? kRoomForConfigs : kRoomForHeaders))
    return;
  bytes_read_ += key.size() + out.size();
  add(key, std::string(text_of(out)));
}

void Journal::hold(uint64_t id, const std::function<std::shared_ptr<const void>()>& make) {
  const std::lock_guard lock(mutex_);
  if (!files_.contains(id)) files_.emplace(id, make());
}

// A list, since adding a key to a Json object takes linear time.
Json Journal::answers(Holds least) const {
  Json list = Json::array();
  const std::lock_guard lock(mutex_);
  for (const auto& [key, answer] : answers_)
    if (least == Holds::ForThisPlan || key.front() == mark_of(least))
      list.push_back(Json::array({key, answer}));
  return list;
}

Journal::KeptFiles Journal::close() {
  is_closed_ = true;
  const std::lock_guard lock(mutex_);
  std::erase_if(answers_, [](const auto& entry) {
    return entry.first.front() == mark_of(Holds::ForThisPlan);
  });
  return std::exchange(files_, {});
}

}  // namespace graftfs
